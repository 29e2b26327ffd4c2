defaults: [_built, _self_]
path: null                 # a folder or a file; for benchmark=hub, the data set's id
text_column: text          # the column of the text, or a template such as "{title}: {body}"
pair_column: text_pair     # the column of a second text, such as a hypothesis, if the data has it
label_column: label        # the column of the label; for several labels for a row, a list of columns of 0 and 1, or of one that holds lists; with null, the task is to model the text itself
feature_columns: null      # the columns of a table of numbers and categories; unset, where no column holds text, all but the label, identifiers, dates and constants
prompt_column: prompt      # the column of the prompt in a generation task, or a template
response_column: response  # the column of the text that the model is to write
image_column: image        # the column of the image, in a Parquet file or on the hub
task_column: null          # a column that says which task a row belongs to
columns: null              # names for a table that has no header, or whose rows are lists: [label,title,text]
unlabelled: null           # the label that marks a row as having none; such rows are left out and counted
skip_empty: null           # leave out and count the rows that have an empty cell; unset, it is on for the hub and with unlabelled
