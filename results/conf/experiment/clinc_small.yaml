# @package _global_
# Five CLINC150 domains with a head for each, cut to fit a CPU.
defaults: [clinc, _self_]

benchmark: {n_tasks: 5, max_train_rows: 450, max_test_rows: 450, max_validation_rows: 45}
optimizer: {lr: 4.0e-3}
