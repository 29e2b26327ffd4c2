# @package _global_
# What might hold Kronecker EWC++ back on the text benchmark, one thing at a time. The rows are those of tune_intents.
defaults: [_measured, _uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 15.0}}
hydra:
  sweeper:
    params: {experiment: intents, benchmark.max_test_rows: 15, seed: 100}
    cases:
      - {method.directions: "16,48"}
      - {method.every: 1}
      - {guard.max_grad_norm: "null"}
      - {method: online_ewc, method.strength: "15,40"}
