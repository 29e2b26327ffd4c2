# @package _global_
# CIFAR-100 in five tasks of twenty classes, at 56 pixels, cut to fit a CPU.
defaults: [cifar100, _self_]

benchmark: {classes_per_task: 20, max_train_rows: 1000, max_test_rows: 600, max_validation_rows: 100}
model: {image_size: 56}
train: {epochs: 2, batch_size: 32, eval_batch_size: 128}
evaluation: {future_tasks: false}
