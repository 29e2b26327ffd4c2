# @package _global_
# Fine-tuning against EWC++ on three permutations of digits, with the three seeds that a verdict needs.
hydra:
  sweeper:
    params:
      method: finetune,ewc_pp
      benchmark.n_tasks: 3
      seed: 0,1,2
