# @package _global_
# A TPE search over the penalty's strength and the learning rate.
defaults:
  - override /tracker: wandb
  - override /hydra/sweeper: tpe

hydra:
  sweeper:
    trials: 20
    params:
      method.strength: tag(log,interval(1,1000))
      optimizer.lr: tag(log,interval(3e-4,1e-2))
