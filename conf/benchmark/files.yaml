# Your own labelled texts: benchmark.path holds <task>/{train,test}.jsonl[.gz].
defaults: [_common, _self_]
_target_: perdure.tasks.files.TaskFiles
path: null
text_column: text
pair_column: text_pair  # a second text, used where the files have it
label_column: label
