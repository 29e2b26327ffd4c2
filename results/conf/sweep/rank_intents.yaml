# @package _global_
# LoRA on a transformer: at rank 1, at rank 16, and grown from rank 1 by trial and on a timetable.
defaults: [_measured, _uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 15.0}}
hydra:
  sweeper:
    params: {experiment: intents_rank_one, seed: "0,1"}
    cases:
      - {growth.trial: true}
      - {growth.every: 40, growth.place: evidence, growth.start: gradient}
      - {growth: none, adapter.rank: 16, adapter.alpha: 32}
      - {growth: none}
