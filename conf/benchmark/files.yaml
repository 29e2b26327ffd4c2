# Your own tables, texts or images, in the folder benchmark.path.
defaults: [_tabular, _self_]
_target_: perdure.tasks.files.TaskFiles
passage_length: 800  # characters in a passage of a .txt file
