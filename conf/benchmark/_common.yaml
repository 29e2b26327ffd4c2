scenario: task            # task: a head each; domain: one shared head; class: choose among all classes so far
train_logits: seen        # the classes in a class-incremental softmax: seen or current
n_tasks: null             # how many tasks; unset, all
order: null               # task names, in the order to learn them
max_train_rows: null      # per task
max_test_rows: null       # per task; it limits the validation rows too
validation_fraction: 0.1  # of the training rows, where a task has no validation rows
seed: ${seed}             # for sampling and splits
