# @package _global_
# Split MNIST as in Buzzega et al. 2020: rotated_mnist's model, class-incremental, in batches of ten.
defaults:
  - rotated_mnist
  - override /benchmark: split_mnist
  - _self_

benchmark: {scenario: class, train_logits: seen, pad: 0, max_train_rows: null}
optimizer: {lr: 0.03}
train: {batch_size: 10}
tuned:
  ewc_pp: {factors: 180.0}
  ewc: {factors: 180.0}
  online_ewc: {factors: 180.0}
  si_damping: 0.9
  der_pp: 0.2
  der_pp_beta: 1.0
