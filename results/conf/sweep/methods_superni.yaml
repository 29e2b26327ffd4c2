# @package _global_
# ewc_pp as tuned by tune_superni, and self_distill at its default strength.
train: {equal_steps: false}
hydra:
  sweeper:
    params: {experiment: superni_small, seed: "0,1,2"}
    cases:
      - {method: self_distill, method.max_tokens: 64}
      - {method: "ewc_pp,finetune"}
