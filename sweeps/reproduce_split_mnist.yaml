# @package _global_
# The Split MNIST table of Hsu et al. 2018: seven methods, three scenarios, five seeds each.
defaults:
  - override /tracker: wandb

hydra:
  sweeper:
    params:
      experiment: split_mnist
      seed: 0,1,2,3,4
      benchmark.scenario: task,domain,class
      method: finetune,ewc,online_ewc,si,lwf,replay,joint
