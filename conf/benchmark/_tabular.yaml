defaults: [_built, _self_]
path: null                 # a folder, or for the hub an id
text_column: text          # a column's name, or a template such as "{title}: {body}"
pair_column: text_pair     # a second text, used where the data has it
label_column: label        # null: model the text itself
prompt_column: prompt      # likewise, for generation
response_column: response  # what the model is to write
image_column: image        # in Parquet or on the hub
task_column: null          # make a task of each of its values
