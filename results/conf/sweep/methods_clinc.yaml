# @package _global_
# As tuned by tune_clinc.
hydra:
  sweeper:
    params: {experiment: clinc_class, seed: "0,1,2"}
    cases:
      - {method: ewc_pp, method.space: "kronecker,factors"}
      - {method: "finetune,olora,joint"}
      - {method: replay, benchmark.train_logits: seen}
      - {method: frozen, optimizer.lr: 1.6e-2}
