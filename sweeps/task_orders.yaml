# @package _global_
# Three orders of the five digits tasks, for each method, three seeds each.
defaults:
  - override /tracker: wandb

hydra:
  sweeper:
    params:
      benchmark.order: >-
        [perm1,perm2,perm3,perm4,perm5],[perm5,perm4,perm3,perm2,perm1],[perm3,perm1,perm5,perm2,perm4]
      method: finetune,ewc_pp
      seed: 0,1,2
