# @package _global_
# Layers inserted on digits at rank 16, where capacity does not bind.
defaults: [_measured, _uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 20.0}}
hydra:
  sweeper:
    params: {experiment: digits, adapter.rank: 16, adapter.alpha: 32, seed: "0,1,2,3,4"}
    cases:
      - {growth: none}
      - {growth: depth, growth.trial: "true,false"}
