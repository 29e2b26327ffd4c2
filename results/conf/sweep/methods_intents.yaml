# @package _global_
# As tuned by tune_intents.
defaults: [_measured, _uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 15.0}}
hydra:
  sweeper:
    params: {experiment: intents, benchmark.max_test_rows: 300, benchmark.max_validation_rows: 150, seed: "0,1,2"}
    cases:
      - {method: ewc_pp, method.space: "kronecker,product,factors"}
      - {method: "gpm,inflora,ewc_lora,olora,n_lora,ella,replay,joint"}
      - {method: "finetune,sd_lora", optimizer.lr: 4.0e-4}
