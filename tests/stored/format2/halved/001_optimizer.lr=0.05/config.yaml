format: 2
seed: 0
out: /moved/halved/001_optimizer.lr=0.05
data_dir: null
init_from: null
callbacks: []
per_task: {}
train:
  epochs: 21
  steps_per_task: 8
  batch_size: 64
  accumulate: 1
  eval_batch_size: 512
  validate_every: null
  patience: null
  restore_best: false
  keep_optimizer: false
  open_ended: false
  max_seconds: null
  group_by_length: true
  pack: false
  cache_prefix: true
replay:
  size: 0
  balanced: false
  batch_size: null
evaluation:
  every_n_steps: null
  future_tasks: true
  max_new_tokens: null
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
  n_tasks: 2
  order: null
  max_train_rows: null
  max_test_rows: null
  max_validation_rows: null
  validation_fraction: 0.1
  seed: 0
  prompt: null
  system_prompt: null
  metric: null
  augment: none
  rules_version: 2
  _target_: perdure.benchmarks.digits.PermutedDigits
model:
  _target_: perdure.models.mlp.MLP
  hidden:
  - 8
  input_mean: 0.0
  input_std: 1.0
  pretrain_steps: 0
  pretrain_lr: 0.003
  pretrain_batch_size: 64
  bias: true
  init: default
adapter:
  _target_: perdure.adapters.lora.LoRA
  rank: 2
  alpha: 8.0
  dropout: 0.0
  rslora: false
  targets: null
  init: null
head:
  align: false
  drift: true
  _target_: perdure.heads.base.LinearHead
method:
  space: kronecker
  labels: sampled
  directions: 16
  curvature: labels
  _target_: perdure.methods.ewc_pp.EWCPlusPlus
  strength: 20.0
  gamma: 1.0
  decay: 0.999
  every: 10
growth:
  patience: 2
  min_delta: 0.05
  cooldown: 1
  max_events: 10
  max_events_per_task: 2
  max_parameters: null
  min_steps_left: 10
  every: null
  trial: false
  trial_steps: null
  min_gain: null
  place: null
  start: null
  freeze: null
  _target_: perdure.growth.rank.RankGrowth
  amount: 4
guard:
  _target_: perdure.training.guard_callback.Guard
  max_grad_norm: 1.0
  max_loss: null
  max_above_chance: null
  max_consecutive_skips: 50
optimizer:
  _target_: perdure.training.optimizers.AdamW
  lr: 0.05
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
  experiment: digits
  benchmark: digits
  model: mlp
  adapter: lora
  head: linear
  method: ewc_pp
  growth: rank
  guard: standard
  optimizer: adamw
  schedule: cosine
  tracker: none
user_settings:
  given:
  - adapter.rank
  - benchmark.n_tasks
  - model.hidden
  - model.pretrain_steps
  - optimizer.lr
  - train.steps_per_task
  ignored: {}
