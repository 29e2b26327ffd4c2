format: 1
seed: 0
out: /moved/sweep/000_method.strength=1
data_dir: null
init_from: null
train:
  epochs: 21
  steps_per_task: 16
  batch_size: 64
  accumulate: 1
  eval_batch_size: 512
  validate_every: 3
  restore_best: false
  keep_optimizer: false
  open_ended: false
  max_seconds: null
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
  n_tasks: 2
  order: null
  max_train_rows: 64
  max_test_rows: 50
  max_validation_rows: null
  validation_fraction: 0.1
  seed: 0
  prompt: null
  metric: null
  _target_: perdure.tasks.digits.PermutedDigits
model:
  _target_: perdure.models.mlp.MLP
  hidden:
  - 6
  input_mean: 0.0
  input_std: 1.0
  pretrain_steps: 60
  pretrain_lr: 0.003
  pretrain_batch_size: 64
adapter:
  _target_: perdure.lora.config.LoRA
  rank: 2
  alpha: 8.0
  dropout: 0.0
  rslora: false
  targets: null
  init: null
method:
  space: kronecker
  labels: observed
  directions: 2
  _target_: perdure.methods.ewc_pp.EWCPlusPlus
  strength: 1
  gamma: 1.0
  decay: 0.999
  every: 100
growth:
  patience: 1
  min_delta: 1000000000.0
  cooldown: 1
  max_events: 1
  max_events_per_task: 2
  max_parameters: null
  min_steps_left: 2
  _target_: perdure.growth.rank.RankGrowth
  amount: 2
guard:
  _target_: perdure.training.guard_callback.Guard
  max_grad_norm: 1.0
  max_loss: null
  max_above_chance: null
  max_consecutive_skips: 50
optimizer:
  _target_: perdure.training.optimizers.SGD
  lr: 0.1
  weight_decay: 0.0
  momentum: 0.9
schedule:
  warmup: 0.0
  floor: 0.0
  _target_: perdure.training.schedules.Cosine
tracker:
  _target_: perdure.results.tracking.config.Tracker
choices:
  experiment: digits
  benchmark: digits
  model: mlp
  adapter: lora
  method: ewc_pp
  growth: rank
  guard: standard
  optimizer: sgd
  schedule: cosine
  tracker: none
