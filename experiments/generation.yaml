# @package _global_
# Questions and maths problems that SmolLM2-135M learns to answer.
defaults:
  - override /benchmark: generation
  - override /model: hf

benchmark: {max_train_rows: 1000, max_test_rows: 300}
model: {name: HuggingFaceTB/SmolLM2-135M, max_length: 256, default_targets: attention}
optimizer: {lr: 1.0e-3}
train: {epochs: 1, batch_size: 8, eval_batch_size: 32}
