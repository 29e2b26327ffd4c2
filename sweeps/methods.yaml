# @package _global_
# Each method, five seeds each.
hydra:
  sweeper:
    params:
      method: finetune,ewc_pp
      seed: 0,1,2,3,4
