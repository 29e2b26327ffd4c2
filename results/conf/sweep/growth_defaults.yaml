# @package _global_
# Each kind of growth with none of its keys given, beside no growth.
defaults: [_uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 20.0}}
hydra:
  sweeper:
    params: {seed: "0,1,2"}
    cases:
      - {experiment: digits, growth: "none,rank,width,depth"}
      - {experiment: mnist_plateaus, adapter: none, method.space: factors, growth: "none,width,depth"}
      - {experiment: mnist_plateaus, method: replay, growth: "none,rank,width,depth"}
