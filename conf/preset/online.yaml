# @package _global_
# For learning from feedback: a step for each example.
defaults:
  - override /schedule: cosine

optimizer: {lr: 2.0e-3, weight_decay: 0.01}
schedule: {warmup: 100, floor: 1.0e-5}
train: {batch_size: 1}
online: {threshold: 0.3, queue: 64, consolidate_every: 1000}
tuned:
  space: factors
  peak: 0.01
  ewc_pp: {factors: 2000.0}
  ewc: {factors: "${tuned.ewc_pp.factors}"}
  online_ewc: {factors: "${tuned.ewc_pp.factors}"}
