# @package _global_
hydra:
  sweeper:
    params: {experiment: superni_small, seed: "0,1,2"}
    cases:
      - {method: self_distill, method.max_tokens: 64}
      - {method: "ewc_pp,finetune"}
