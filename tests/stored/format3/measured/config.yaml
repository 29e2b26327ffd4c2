format: 3
seed: 0
out: /moved/measured
data_dir: null
init_from: null
callbacks: []
per_task: {}
train:
  epochs: null
  steps_per_task: null
  tokens_per_task: null
  batch_size: 16
  accumulate: 1
  eval_batch_size: 64
  validate_every: null
  patience: null
  restore_best: false
  keep_optimizer: false
  open_ended: false
  max_seconds: null
  equal_steps: true
  group_by_length: false
  pack: null
  auto_sees_earlier_tasks: true
  cache_prefix: true
replay:
  size: 0
  balanced: false
  batch_size: null
  share: 0.0
evaluation:
  every_n_steps: null
  every_n_rows: null
  past_tasks: null
  future_tasks: true
  max_new_tokens: null
  stop: null
  predictions: false
probes:
  path: null
  max_rows: null
  metric: accuracy
  chat_template: false
  lm_eval: null
  shots: null
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: ddp
  precision: 32-true
  deterministic: true
  compile: false
  workers: null
checkpoint:
  every_n_steps: null
  every_seconds: 300.0
benchmark:
  scenario: task
  train_logits: seen
  repeated_labels: null
  n_tasks: null
  order:
  - pairs
  max_train_rows: null
  max_test_rows: null
  max_validation_rows: null
  validation_fraction: 0.1
  seed: 0
  prompt: null
  system_prompt: null
  metric: null
  answer_after: null
  augment: none
  rules_version: 3
  builder: class
  shuffle_classes: false
  degrees: null
  random_angles: false
  pad: 0
  first_task_classes: null
  classes_per_task: null
  class_order: null
  path: /moved/inputs/stages
  text_column: text
  pair_column: text_pair
  label_column: label
  feature_columns: null
  prompt_column: prompt
  response_column: response
  image_column: image
  task_column: null
  columns: null
  unlabelled: null
  skip_empty: null
  _target_: perdure.benchmarks.files.TaskFiles
  passage_length: 800
  test_split: test
  test_fraction: 0.2
stream:
  _target_: perdure.streams.epochs.Epochs
model:
  _target_: perdure.models.hf.model.HuggingFace
  name: /moved/inputs/llama
  head: auto
  pooling: mean
  max_length: null
  default_targets: all
  chat_template: null
  template_args: null
  template_date: '2024-07-26'
  image_size: null
  dtype: float32
  quantize: none
  gradient_checkpointing: null
  trust_remote_code: false
  rules_version: 3
adapter:
  _target_: perdure.adapters.lora.LoRA
  rank: 8
  alpha: 16.0
  dropout: 0.0
  rslora: false
  targets: null
  init: null
head:
  align: false
  drift: true
  _target_: perdure.heads.base.LinearHead
objective:
  _target_: perdure.objectives.auto.Auto
  beta: null
  group_size: null
  reward: null
method:
  _target_: perdure.measuring.method.Measured
  name: /moved/dpo_then_grpo/adapters/01-pairs
  models:
  - /moved/dpo_then_grpo/adapters/01-pairs
growth:
  _target_: perdure.growth.callback.NoGrowth
guard:
  _target_: perdure.lightning.guard_callback.Guard
  max_grad_norm: 1.0
  max_loss: null
  max_above_chance: null
  max_consecutive_skips: 50
optimizer:
  _target_: perdure.training.optimizers.AdamW
  lr: 0.001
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
  _target_: perdure.tracking.config.Tracker
choices:
  experiment: none
  benchmark: files
  stream: none
  model: hf
  adapter: lora
  head: linear
  objective: auto
  method: measured
  growth: none
  guard: standard
  optimizer: adamw
  schedule: cosine
  tracker: none
user_settings:
  given:
  - benchmark.order
  - benchmark.path
  - model.name
  ignored: {}
  automatic:
    benchmark:
      train_logits: auto
