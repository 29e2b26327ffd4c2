# @package _global_
# As tuned by tune_text.
defaults: [_measured, _uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 30.0}}
hydra:
  sweeper:
    params: {experiment: text_small, seed: "0,1,2"}
    cases:
      - {method: ewc_pp, method.every: 4, method.space: "kronecker,factors"}
      - {method: "finetune,olora,replay,frozen"}
      - {method: joint, optimizer.lr: 0.003}
