# @package _global_
# As tuned by tune_rivals_clinc, and EWC++ to compare with.
hydra:
  sweeper:
    params: {experiment: clinc_class, seed: "0,1,2", method: "ewc_pp,ewc_lora,n_lora,ella,inflora,sd_lora"}
