format: 1
seed: 0
out: /moved/encoder_interrupted
data_dir: null
init_from: null
train:
  epochs: 3
  steps_per_task: 16
  batch_size: 8
  accumulate: 1
  eval_batch_size: 64
  validate_every: null
  restore_best: false
  keep_optimizer: false
  open_ended: false
  max_seconds: null
  group_by_length: true
  cache_prefix: true
replay:
  size: 0
  balanced: false
  batch_size: null
evaluation:
  every_n_steps: null
  future_tasks: true
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  deterministic: true
  compile: false
checkpoint:
  every_n_steps: null
  every_seconds: 300.0
benchmark:
  scenario: task
  train_logits: seen
  repeated_labels: null
  n_tasks: null
  order: null
  max_train_rows: null
  max_test_rows: null
  max_validation_rows: null
  validation_fraction: 0.1
  seed: 0
  prompt: null
  metric: null
  builder: class
  shuffle_classes: false
  degrees: null
  pad: 0
  path: /moved/inputs/tasks
  text_column: text
  pair_column: text_pair
  label_column: label
  prompt_column: prompt
  response_column: response
  image_column: image
  task_column: null
  _target_: perdure.tasks.files.TaskFiles
  passage_length: 800
model:
  _target_: perdure.models.hf.HuggingFace
  name: /moved/inputs/bert
  head: auto
  pooling: mean
  max_length: 256
  chat_template: null
  image_size: null
  gradient_checkpointing: false
  trust_remote_code: false
adapter:
  _target_: perdure.lora.config.LoRA
  rank: 2
  alpha: 16.0
  dropout: 0.0
  rslora: false
  targets: null
  init: null
method:
  space: kronecker
  labels: observed
  directions: 2
  _target_: perdure.methods.ewc.EWC
  strength: 100.0
  max_rows: null
growth:
  _target_: perdure.growth.callback.NoGrowth
guard:
  _target_: perdure.training.guard_callback.Guard
  max_grad_norm: 1.0
  max_loss: null
  max_above_chance: null
  max_consecutive_skips: 50
optimizer:
  _target_: perdure.training.optimizers.AdamW
  lr: 0.02
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
schedule:
  warmup: 0.0
  floor: 0.0
  _target_: perdure.training.schedules.Cosine
tracker:
  _target_: perdure.results.tracking.config.Tracker
choices:
  experiment: none
  benchmark: files
  model: hf
  adapter: lora
  method: ewc
  growth: none
  guard: standard
  optimizer: adamw
  schedule: cosine
  tracker: none
