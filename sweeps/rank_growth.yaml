# @package _global_
# Starting ranks with and without rank growth, at one LoRA scale, three seeds each.
defaults:
  - override /tracker: wandb

adapter:
  alpha: ${perdure.times:2,${adapter.rank}}
hydra:
  sweeper:
    params:
      adapter.rank: 2,4,16
      growth: none,rank
      seed: 0,1,2
