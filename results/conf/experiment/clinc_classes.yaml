# @package _global_
# experiment=classes on the rows of clinc_class: five CLINC150 domains, cut to fit a CPU.
defaults:
  - classes
  - override /benchmark: clinc
  - _self_

benchmark: {n_tasks: 5, max_train_rows: 450, max_test_rows: 225, max_validation_rows: 45}
