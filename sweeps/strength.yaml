# @package _global_
# A grid of penalty strengths, three seeds each.
defaults:
  - override /tracker: wandb

hydra:
  sweeper:
    params:
      method.strength: 1,3,10,30,100,300,1000
      seed: 0,1,2
