# @package _global_
# As online, but slower to learn and to forget, and choosier.
defaults:
  - online
  - _self_
  - override /guard: standard

optimizer: {lr: 5.0e-4, weight_decay: 0.02}
guard: {max_grad_norm: 0.5}
online: {threshold: 0.5}
tuned:
  ewc_pp: {factors: 5000.0}
