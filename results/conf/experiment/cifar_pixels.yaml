# @package _global_
# CIFAR-100 in twenty tasks of five classes with a head for each, for an MLP on the pixels that trains whole.
defaults:
  - override /benchmark: cifar100
  - override /model: mlp
  - override /adapter: none

benchmark: {scenario: task, classes_per_task: 5, max_train_rows: 1000, max_validation_rows: 100}
model: {hidden: [100, 100]}
train: {epochs: 3, batch_size: 32, eval_batch_size: 512}
evaluation: {future_tasks: false}
