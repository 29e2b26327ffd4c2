# @package _global_
# Permuted MNIST as in van de Ven and Tolias 2019: an MLP of 2×1000 with all weights trained.
defaults:
  - override /benchmark: permuted_mnist
  - override /model: mlp
  - override /adapter: none
  - override /head: linear
  - override /guard: none
  - override /schedule: constant

model: {hidden: [1000, 1000]}
optimizer: {lr: 1.0e-4}
train: {steps_per_task: 5000, batch_size: 128, eval_batch_size: 1024, equal_steps: false}
tuned:
  gpm: [0.95, 0.99]  # as Saha et al. 2021 have them on a smaller MLP
