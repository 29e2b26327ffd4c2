# @package _global_
# The smallest example: LoRA on one frozen 4→8 linear layer learns a known update by regression.
defaults:
  - override /benchmark: linear_update
  - override /model: mlp
  - override /method: finetune
  - override /schedule: constant

model: {hidden: [], pretrain_steps: 300, pretrain_lr: 5.0e-2}
adapter: {rank: 4, alpha: 8.0}
optimizer: {lr: 5.0e-2}
train: {steps_per_task: 50, batch_size: 32}
