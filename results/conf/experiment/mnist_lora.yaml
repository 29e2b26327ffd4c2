# @package _global_
# Five permutations of 4,000 MNIST images, for LoRA on an MLP that is frozen as it was drawn.
defaults:
  - override /benchmark: permuted_mnist
  - override /model: mlp

benchmark: {n_tasks: 5, pad: 0, max_train_rows: 4000, max_test_rows: 1000, max_validation_rows: 400}
adapter: {rank: 32, alpha: 64.0}
optimizer: {lr: 2.0e-3}
train: {epochs: 4, batch_size: 64, eval_batch_size: 1024}
evaluation: {future_tasks: false}
