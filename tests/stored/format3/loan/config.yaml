format: 3
seed: 0
out: /moved/loan
data_dir: null
init_from: null
callbacks: []
per_task: {}
train:
  epochs: null
  steps_per_task: 32
  tokens_per_task: null
  batch_size: 8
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
  scenario: domain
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
  path: /moved/inputs/tables
  text_column: text
  pair_column: text_pair
  label_column: label
  feature_columns:
  - size
  - age
  - region
  - big
  - north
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
  _target_: perdure.models.mlp.MLP
  hidden:
  - 8
  input_mean: null
  input_std: null
  pretrain_steps: 0
  pretrain_lr: 0.001
  pretrain_batch_size: 64
  bias: true
  init: default
adapter:
  _target_: perdure.adapters.lora.LoRA
  rank: 1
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
  space: kronecker
  labels: sampled
  directions: null
  shrinkage: 0.4
  curvature: labels
  calibrate: null
  _target_: perdure.methods.ewc_pp.EWCPlusPlus
  strength: 20.0
  gamma: 1.0
  decay: null
  every: null
  max_rows: null
growth:
  patience: null
  min_delta: null
  cooldown: 1
  max_events: null
  max_events_per_task: null
  max_parameters: null
  min_steps_left: 10
  every: null
  trial: null
  _target_: perdure.growth.rank.RankGrowth
  amount: 8
guard:
  _target_: perdure.lightning.guard_callback.Guard
  max_grad_norm: 1.0
  max_loss: null
  max_above_chance: null
  max_consecutive_skips: 50
optimizer:
  _target_: perdure.training.optimizers.AdamW
  lr: 0.005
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
  model: mlp
  adapter: lora
  head: linear
  objective: auto
  method: ewc_pp
  growth: rank
  guard: standard
  optimizer: adamw
  schedule: cosine
  tracker: none
user_settings:
  given:
  - adapter.rank
  - benchmark.path
  - benchmark.scenario
  - growth.amount
  - model.hidden
  - optimizer.lr
  - train.batch_size
  - train.steps_per_task
  ignored: {}
  notes:
  - The model does not see 'date' (dates). benchmark.feature_columns chooses the columns.
  automatic:
    choices:
      head: auto
    head:
      align: false
      drift: true
      _target_: perdure.heads.base.LinearHead
    benchmark:
      train_logits: auto
