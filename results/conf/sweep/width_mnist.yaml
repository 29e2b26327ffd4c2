# @package _global_
# An MLP on twenty permutations: at 12 and 200 units, and grown from 12 by trial, on a timetable and at every plateau.
defaults: [_measured, _self_]
hydra:
  sweeper:
    params: {experiment: mnist_narrow, seed: "0,1,2"}
    cases:
      - {growth: none, method.strength: 3}
      - {growth: none, model.hidden: "[200]"}
      - {growth.trial: "true,false"}
      - {growth.trial: false, growth.every: 25, growth.amount: 10, growth.start: gradient}
