# Your own tables, texts or images, at benchmark.path.
defaults: [_tabular, _self_]
_target_: perdure.benchmarks.files.TaskFiles
passage_length: 800  # characters in a passage of a .txt file
test_split: test     # the split that is reported: test, or validation if the test labels are hidden
test_fraction: 0.2   # the share of rows that becomes the test set, if a single file or a folder of class folders has none
