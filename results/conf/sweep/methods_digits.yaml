# @package _global_
# Every method, as tuned by tune_digits.
defaults: [_measured, _uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 20.0}, ewc: {kronecker: 80.0}, online_ewc: {kronecker: 80.0}}
hydra:
  sweeper:
    params: {experiment: digits, growth.trial: false, evaluation.every_n_steps: 10, seed: "0,1,2"}
    cases:
      - {method: "ewc_pp,online_ewc,ewc", method.space: "kronecker,product,factors"}
      - {method: "si,lwf,olora,replay,der_pp"}
      - {method: finetune, optimizer.lr: 1.0e-3}
      - {method: frozen, optimizer.lr: 3.0e-2}
      - {method: "separate,joint", optimizer.lr: 1.0e-2}
