# @package _global_
# An easy task, a hard one and the hard one again, from rank 2. Needs results/ on the PYTHONPATH.
defaults: [_measured, _uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 20.0}}
hydra:
  sweeper:
    params:
      experiment: digits
      benchmark: needs
      adapter.rank: 2
      adapter.alpha: 4
      growth.trial: "true,false"
      seed: "0,1,2,3,4"
