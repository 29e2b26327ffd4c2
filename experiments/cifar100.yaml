# @package _global_
# CIFAR-100 in ten tasks without a task id, on DINOv2-small.
defaults:
  - override /benchmark: cifar100
  - override /model: hf

model: {name: facebook/dinov2-small}
benchmark: {train_logits: current}
