# @package _global_
# Your own labelled texts, images or tables at benchmark.path, a few classes at a time, with no rows stored.
defaults:
  - override /benchmark: files
  - override /model: hf
  - override /head: kda

benchmark: {scenario: class}
model: {name: auto}
optimizer: {lr: 2.0e-3}
train: {epochs: 2, batch_size: 16}
tuned:
  classes_per_task: auto
  curvature: features
