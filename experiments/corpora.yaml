# @package _global_
# Four books, whose language SmolLM2-135M models one after another. Needs data_dir.
defaults:
  - override /benchmark: corpora
  - override /model: hf

model: {name: HuggingFaceTB/SmolLM2-135M, default_targets: attention}
optimizer: {lr: 1.0e-3}
train: {epochs: 1, batch_size: 8}
