format: 3
seed: 0
out: /moved/stacked
data_dir: null
init_from: null
callbacks: []
per_task: {}
train:
  epochs: null
  steps_per_task: 10
  tokens_per_task: null
  batch_size: 8
  accumulate: 1
  eval_batch_size: 64
  validate_every: 1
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
  _target_: perdure.benchmarks.corpus.Corpus
  path: /moved/inputs/corpora/first.txt
  per_file: false
  text_column: text
  held_out: null
  passage_length: null
stream:
  _target_: perdure.streams.epochs.Epochs
model:
  _target_: perdure.models.moe.MixtureOfExperts
  vocabulary: 260
  size: 4
  blocks: 1
  heads: 1
  experts: 2
  top_k: 2
  expert_size: 4
  context: 8
  ternary: false
  balance: 0.01
  l1: 0.0
  init_std: null
adapter:
  _target_: perdure.adapters.base.NoAdapter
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
  _target_: perdure.methods.finetune.FineTune
growth:
  patience: null
  min_delta: null
  cooldown: 1
  max_events: null
  max_events_per_task: null
  max_parameters: null
  min_steps_left: 1
  every: null
  trial: null
  _target_: perdure.growth.depth.DepthGrowth
  init: null
  train: null
  inherit: 1.0
guard:
  _target_: perdure.lightning.guard_callback.Guard
  max_grad_norm: 1.0
  max_loss: null
  max_above_chance: null
  max_consecutive_skips: 50
optimizer:
  _target_: perdure.training.optimizers.AdamW
  lr: 0.006
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.99
  eps: 1.0e-08
schedule:
  warmup: 0.02
  floor: 0.0
  _target_: perdure.training.schedules.WarmupStableDecay
  decay: 0.3
tracker:
  _target_: perdure.tracking.config.Tracker
choices:
  experiment: moe_growth
  benchmark: corpus
  stream: none
  model: moe
  adapter: none
  head: linear
  objective: auto
  method: finetune
  growth: depth
  guard: standard
  optimizer: adamw
  schedule: wsd
  tracker: none
user_settings:
  given:
  - benchmark.path
  - growth.min_steps_left
  - model.blocks
  - model.context
  - model.expert_size
  - model.experts
  - model.heads
  - model.size
  - model.vocabulary
  - train.batch_size
  - train.restore_best
  - train.steps_per_task
  - train.validate_every
  ignored: {}
  automatic:
    choices:
      head: auto
    head:
      align: false
      drift: true
      _target_: perdure.heads.base.LinearHead
    benchmark:
      train_logits: auto
