# @package _global_
# Instruction tuning of SmolLM2-135M-Instruct on Super-NaturalInstructions, with probes of what it could do before.
defaults:
  - override /benchmark: superni
  - override /model: hf

model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, max_length: 512, default_targets: attention}
optimizer: {lr: 2.0e-3}
train: {epochs: 1, batch_size: 8, eval_batch_size: 32}
evaluation: {predictions: true}
probes: {path: "${data_dir}/probes"}
tuned:
  ewc_pp: {factors: 3000.0}  # as tuned for text_tasks
