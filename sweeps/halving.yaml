# @package _global_
# 27 settings of the strength, the learning rate and the rank, of which only the best learn all tasks.
defaults:
  - override /tracker: wandb
  - override /hydra/sweeper: halving

hydra:
  sweeper:
    params:
      optimizer.lr: 1e-3,3e-3,1e-2
      adapter.rank: 2,4,8
      method.strength: 2,20,200
