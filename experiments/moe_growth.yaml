# @package _global_
# A mixture-of-experts language model that starts from scratch with one block, and grows. Needs benchmark.path.
defaults:
  - override /benchmark: corpus
  - override /model: moe
  - override /adapter: none
  - override /method: finetune
  - override /growth: depth
  - override /schedule: cyclic_cosine

optimizer: {lr: 2.0e-3}
schedule: {cycle: 500, floor: 1.0e-5}
# Validation falls at the end of each cycle, so that a restart of the rate is not taken for a plateau.
train: {steps_per_task: 14000, batch_size: 16, eval_batch_size: 32, validate_every: 500, restore_best: true}
growth: {patience: 1, min_delta: 0.02, cooldown: 1, max_events: 3, min_steps_left: 500}
guard: {max_above_chance: 0.5}
