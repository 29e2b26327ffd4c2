# @package _global_
# How a layer that is inserted on digits should train, and how strong a Fisher it should inherit.
hydra:
  sweeper:
    params:
      experiment: digits_depth
      growth.train: whole,lora
      growth.inherit: 1,4,16
      seed: 100
