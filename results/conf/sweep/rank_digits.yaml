# @package _global_
# Digits from rank 4: at fixed ranks, at every plateau, by trial, and on a timetable.
defaults: [_measured, _uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 20.0}}
hydra:
  sweeper:
    params: {experiment: digits, seed: "0,1,2,3,4"}
    cases:
      - {growth: none}
      - {growth: none, adapter.rank: 20, adapter.alpha: 40}
      - {growth: none, adapter.rank: 44, adapter.alpha: 88}
      - {growth.trial: "false,true"}
      - {growth.trial: true, growth.amount: 12, growth.patience: 1, growth.min_gain: 0.002}
      - {growth.every: 38, growth.amount: 10, growth.max_events_per_task: 1, growth.place: evidence, growth.start: gradient}
