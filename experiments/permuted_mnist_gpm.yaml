# @package _global_
# Permuted MNIST as in Saha et al. 2021: GPM on an MLP of 2×100 without biases, by plain SGD in batches of ten.
defaults:
  - override /benchmark: permuted_mnist
  - override /model: mlp
  - override /adapter: none
  - override /head: linear
  - override /method: gpm
  - override /guard: none
  - override /optimizer: sgd
  - override /schedule: constant

benchmark: {pad: 0}
model: {hidden: [100, 100], bias: false, input_mean: 0.1307, input_std: 0.3081}
optimizer: {lr: 0.01, momentum: 0.0}
train: {epochs: 5, batch_size: 10, eval_batch_size: 1024, equal_steps: false}
evaluation: {future_tasks: false}
tuned:
  gpm: [0.95, 0.99]
