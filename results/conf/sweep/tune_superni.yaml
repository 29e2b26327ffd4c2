# @package _global_
# Three trials for each method, without the probes.
defaults: [_uncalibrated, _self_]
train: {equal_steps: false}
hydra:
  sweeper:
    params:
      experiment: superni_small
      benchmark.max_test_rows: 2
      benchmark.max_validation_rows: 64
      evaluation.future_tasks: false
      probes.path: "null"
      seed: 100
    cases:
      - {method: self_distill, method.max_tokens: 64, method.strength: "0.1,1,10"}
      - {method: ewc_pp, method.strength: "3,30,300"}
