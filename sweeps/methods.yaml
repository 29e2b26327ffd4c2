# @package _global_
# Each method that serves all tasks with one model, five seeds each.
defaults:
  - override /tracker: wandb

hydra:
  sweeper:
    params:
      method: finetune,ewc_pp,online_ewc,ewc,si,lwf,replay,der_pp,agem,gpm,olora,n_lora,ella,sd_lora,inflora,ewc_lora,merge,frozen,joint
      seed: 0,1,2,3,4
