# @package _global_
# As tuned by tune_rivals_digits, and EWC++ to compare with.
defaults: [_measured, _uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 20.0}}
hydra:
  sweeper:
    params: {experiment: digits, growth.trial: false, seed: "0,1,2"}
    cases:
      - {method: "ewc_pp,ewc_lora,n_lora,ella,inflora,gpm,agem"}
      - {method: sd_lora, optimizer.lr: 1.0e-2}
