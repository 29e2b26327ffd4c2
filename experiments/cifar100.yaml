# @package _global_
# CIFAR-100 in ten tasks of ten classes on DINOv2-small, with the settings of experiment=classes.
defaults:
  - classes
  - override /benchmark: cifar100
  - _self_

model: {name: facebook/dinov2-small}
