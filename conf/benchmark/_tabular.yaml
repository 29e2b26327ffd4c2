defaults: [_built, _self_]
path: null                 # a folder or a file, or for the hub an id
text_column: text          # a column's name, or a template such as "{title}: {body}"
pair_column: text_pair     # a second text, used where the data has it
label_column: label        # null: model the text itself
prompt_column: prompt      # likewise, for generation
response_column: response  # what the model is to write
image_column: image        # in Parquet or on the hub
task_column: null          # make a task of each of its values
columns: null              # names for a table that has no header, or whose rows are lists: [label,title,text]
unlabelled: null           # the label that marks a row as having none; such rows are left out and counted
skip_empty: null           # leave out rows with an empty cell, counted; unset, on the hub and with unlabelled
