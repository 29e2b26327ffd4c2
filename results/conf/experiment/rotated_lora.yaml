# @package _global_
# mnist_lora with five rotations in place of the permutations.
defaults:
  - mnist_lora
  - override /benchmark: rotated_mnist
  - _self_

benchmark: {random_angles: false}
