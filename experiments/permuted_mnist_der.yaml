# @package _global_
# Permuted MNIST as in Buzzega et al. 2020: rotated_mnist's model and training, on twenty permutations.
defaults:
  - rotated_mnist
  - override /benchmark: permuted_mnist
  - _self_

benchmark: {n_tasks: 20, pad: 0}
tuned:
  si: 1.0
  der_pp_beta: 1.0
