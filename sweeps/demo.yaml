# @package _global_
# Fine-tuning against EWC++ on digits.
hydra:
  sweeper:
    params:
      method: finetune,ewc_pp
      seed: 0,1
