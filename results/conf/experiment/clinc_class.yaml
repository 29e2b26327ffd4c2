# @package _global_
# Five CLINC150 domains, class-incremental, cut to fit a CPU.
defaults: [clinc, {override /head: linear}, _self_]

benchmark: {scenario: class, train_logits: current, n_tasks: 5, max_train_rows: 450, max_test_rows: 225, max_validation_rows: 45}
optimizer: {lr: 4.0e-3}
tuned: {replay_size: 150}
