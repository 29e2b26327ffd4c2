# @package _global_
# ewc_pp as tuned by tune_superni, and self_distill at its default strength.
defaults: [_uncalibrated, _self_]
train: {equal_steps: false}
tuned: {ewc_pp: {kronecker: 30.0}}
hydra:
  sweeper:
    params: {experiment: superni_small, seed: "0,1,2"}
    cases:
      - {method: self_distill, method.max_tokens: 64}
      - {method: "ewc_pp,finetune"}
