# Your own tables, texts or images, at benchmark.path.
defaults: [_tabular, _self_]
_target_: perdure.benchmarks.files.TaskFiles
passage_length: 800  # characters in a passage of a .txt file
test_split: test     # or validation, to score on those rows where the test labels are hidden
test_fraction: 0.2   # carved out of a single file, or a folder of class folders, that has no test rows
