# @package _global_
# Each has about the compute of four blocks for 3,000 steps, or a little more.
defaults: [_measured, _self_]
hydra:
  sweeper:
    params: {experiment: moe_growth}
    cases:
      - {growth: none, model.blocks: 4, train.steps_per_task: 3000}
      - {growth.every: 1000, train.steps_per_task: 4500}
      - {growth: depth, train.steps_per_task: 7500}
      - {growth: none, model.blocks: 2, train.steps_per_task: 5500}
      - {growth: none, model.blocks: 1, train.steps_per_task: 7500}
