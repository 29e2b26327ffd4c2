# @package _global_
# Four text tasks on flan-t5-small, with a prompt that names neither the task nor its labels, cut to fit a CPU.
defaults: [text_tasks, _self_]

benchmark:
  scenario: class
  order: [dbpedia, agnews, sst2, qqp]
  max_train_rows: 160
  max_test_rows: 84
  max_validation_rows: 14
model: {max_length: 40}
optimizer: {lr: 3.0e-3}
train: {batch_size: 8, eval_batch_size: 28}
evaluation: {future_tasks: false}
tuned: {replay_size: 40}
