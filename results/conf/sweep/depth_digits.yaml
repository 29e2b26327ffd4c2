# @package _global_
# Layers inserted on digits, with and without an inherited Fisher.
hydra:
  sweeper:
    params: {experiment: digits_depth, seed: "0,1,2"}
    cases:
      - {growth.train: whole, growth.inherit: "0,1"}
      - {growth.train: lora, growth.inherit: "0,8"}
      - {growth: none}
