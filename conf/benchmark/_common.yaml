scenario: task             # task: the task is known; domain: one shared head; class: choose among all classes so far
train_logits: seen         # the classes in a class-incremental softmax: seen or current
repeated_labels: null      # with scenario=class, a label name that several tasks use is shared, or kept apart
n_tasks: null              # how many tasks to take, or to build from one data set
order: null                # a list of task names, or shuffled
max_train_rows: null       # per task
max_test_rows: null        # per task
max_validation_rows: null  # per task; unset, max_test_rows
validation_fraction: 0.1   # of the training rows, where a task has no validation rows
seed: ${seed}              # for sampling, splits and shuffling; it follows seed
prompt: null               # a template for a model that answers in words, such as "{text}\nTopic:"
system_prompt: null        # a system turn for the rows that have none
metric: null               # for responses and multiple choice: one of those in metrics.md, or the dotted path of a function
augment: none              # of training images: crop_flip, or a list of crop, resized_crop, flip, rotate and jitter
rules_version: 2           # 1 reads and splits data as runs of format 1 did; those runs keep it
