# @package _global_
# Twenty permutations of 8,000 MNIST images, for an MLP that starts with 12 hidden units and trains whole.
defaults:
  - override /benchmark: permuted_mnist
  - override /model: mlp
  - override /adapter: none
  - override /growth: width

benchmark: {n_tasks: 20, pad: 0, max_train_rows: 8000, max_test_rows: 1000, max_validation_rows: 500}
model: {hidden: [12], input_mean: 0.1307}
optimizer: {lr: 3.0e-3}
train: {steps_per_task: 300, batch_size: 64, eval_batch_size: 1024, validate_every: 25}
evaluation: {future_tasks: false}
growth: {amount: 16, patience: 1, min_delta: 0.1, max_events: 40, max_events_per_task: 1}
tuned:
  space: factors
  ewc_pp: {factors: 10.0}
