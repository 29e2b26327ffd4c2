# @package _global_
# Rotated MNIST as in Buzzega et al. 2020: an MLP of 2×100 with all weights trained, by plain SGD for one epoch a task.
defaults:
  - override /benchmark: rotated_mnist
  - override /model: mlp
  - override /adapter: none
  - override /head: linear
  - override /guard: none
  - override /optimizer: sgd
  - override /schedule: constant

# Whole batches. At this learning rate, a last step on the eight rows left over would cost up to 40 points.
benchmark: {validation_fraction: 0.01, max_train_rows: 59392}
model: {hidden: [100, 100], init: xavier}
optimizer: {lr: 0.1, momentum: 0.0}
train: {epochs: 1, batch_size: 128, eval_batch_size: 1024, equal_steps: false}
evaluation: {future_tasks: false}
tuned:  # that paper's, whose λ and c are half of our strengths
  replay_size: 200
  ewc_space: factors
  ewc_pp: {factors: 1.4}
  ewc: {factors: 1.4}
  online_ewc: {factors: 1.4}
  si: 2.0
  si_damping: 1.0
  der_pp: 1.0
  gpm: [0.95, 0.99]
