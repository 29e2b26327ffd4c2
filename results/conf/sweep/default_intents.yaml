# @package _global_
# EWC++ at its defaults, beside its two best rivals as tuned by tune_intents.
hydra:
  sweeper:
    params: {experiment: intents, benchmark.max_test_rows: 300, benchmark.max_validation_rows: 150, seed: "0,1,2", method: "ewc_pp,finetune,gpm,replay"}
