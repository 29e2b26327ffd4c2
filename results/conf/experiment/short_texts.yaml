# @package _global_
# Two short language tasks: Pythia-14M learns to write the topics of 170 encyclopedia entries, and then of 170 news items.
defaults:
  - override /benchmark: text_tasks
  - override /model: hf

benchmark:
  order: [dbpedia, agnews]
  max_train_rows: 170
  max_test_rows: 300
  max_validation_rows: 150
  prompt: "{text}\n{task}:"
model: {name: EleutherAI/pythia-14m, head: lm, max_length: 48}
adapter: {targets: [query_key_value, dense, dense_h_to_4h, dense_4h_to_h]}
optimizer: {lr: 2.0e-3}
train: {epochs: 4, batch_size: 16, eval_batch_size: 150, validate_every: 1000}
evaluation: {future_tasks: false}
