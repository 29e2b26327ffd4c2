defaults: [_built, _self_]
path: null
# Each is a column's name, or a text with names in braces, such as "{title}: {body}".
text_column: text
pair_column: text_pair  # a second text, used where the data has it
label_column: label     # null: model the text itself
prompt_column: prompt
response_column: response
image_column: image
task_column: null       # make a task of each of its values
