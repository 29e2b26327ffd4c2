# @package _global_
# Layers inserted on digits at rank 2, where capacity binds.
defaults: [_measured, _uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 20.0}}
hydra:
  sweeper:
    params: {experiment: digits, adapter.rank: 2, adapter.alpha: 4, seed: "0,1,2,3,4"}
    cases:
      - {growth: none, method.strength: 5}
      - {growth: depth, growth.trial: true}
      - {growth: depth, growth.trial: false, growth.every: 38, growth.max_events_per_task: 1, growth.place: evidence, growth.freeze: true}
