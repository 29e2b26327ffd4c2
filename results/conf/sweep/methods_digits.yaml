# @package _global_
# Every method, as tuned by tune_digits.
defaults: [_measured, _self_]
hydra:
  sweeper:
    params: {experiment: digits, growth.trial: false, evaluation.every_n_steps: 10, seed: "0,1,2"}
    cases:
      - {method: "ewc_pp,online_ewc,ewc", method.space: "kronecker,product,factors"}
      - {method: "si,lwf,olora,replay,der_pp"}
      - {method: finetune, optimizer.lr: 1.0e-3}
      - {method: frozen, optimizer.lr: 3.0e-2}
      - {method: "separate,joint", optimizer.lr: 1.0e-2}
