# @package _global_
# As tuned by tune_clinc and tune_rivals_clinc.
defaults: [_measured, _uncalibrated, _self_]
hydra:
  sweeper:
    params: {experiment: clinc_class, seed: "0,1,2"}
    cases:
      - {method: ewc_pp, method.space: "kronecker,factors"}
      - {method: "ewc_lora,inflora,n_lora,ella,sd_lora,olora,finetune,joint"}
      - {method: replay, benchmark.train_logits: seen}
      - {method: frozen, optimizer.lr: 1.6e-2}
