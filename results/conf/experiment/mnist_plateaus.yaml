# @package _global_
# Three permutations of 2,000 MNIST images, trained for long enough to reach plateaus. The base is frozen as it was drawn.
defaults:
  - override /benchmark: permuted_mnist
  - override /model: mlp

benchmark: {n_tasks: 3, pad: 0, max_train_rows: 2000, max_test_rows: 1000, max_validation_rows: 300}
model: {hidden: [64, 64], input_mean: 0.1307}
optimizer: {lr: 3.0e-3}
train: {steps_per_task: 300, batch_size: 32, eval_batch_size: 1024, validate_every: 20}
evaluation: {future_tasks: false}
tuned:
  ewc_pp: {factors: 10.0}
