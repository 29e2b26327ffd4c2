# @package _global_
# Two short language tasks at the defaults of a first run: Pythia-14M learns to write the intents of 170 requests about travel, and then of 170 about work.
defaults:
  - override /benchmark: clinc
  - override /model: hf

benchmark: {order: [travel, work], max_train_rows: 170, max_test_rows: 300, max_validation_rows: 150, prompt: "{text}\nIntent:"}
model: {name: EleutherAI/pythia-14m, head: lm}
evaluation: {future_tasks: false}
