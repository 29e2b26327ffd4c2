format: 3
seed: 0
out: /moved/pretraining
data_dir: null
init_from: null
callbacks: []
per_task: {}
train:
  epochs: 1
  steps_per_task: null
  tokens_per_task: 512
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
  share: 0.25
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
  path: /moved/inputs/corpora
  per_file: null
  text_column: text
  held_out: null
  passage_length: null
stream:
  _target_: perdure.streams.epochs.Epochs
model:
  _target_: perdure.models.hf.model.HuggingFace
  name: /moved/inputs/llama
  head: auto
  pooling: mean
  max_length: 16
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
  rank: 1
  alpha: 16.0
  dropout: 0.0
  rslora: false
  targets:
  - v_proj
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
  _target_: perdure.methods.finetune.FineTune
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
  lr: 0.02
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
schedule:
  warmup: 0.05
  floor: 0.0
  _target_: perdure.training.schedules.Cosine
tracker:
  _target_: perdure.tracking.config.Tracker
choices:
  experiment: continual_pretraining
  benchmark: corpus
  stream: none
  model: hf
  adapter: lora
  head: linear
  objective: auto
  method: finetune
  growth: none
  guard: standard
  optimizer: adamw
  schedule: cosine
  tracker: none
user_settings:
  given:
  - adapter.rank
  - adapter.targets
  - benchmark.path
  - model.max_length
  - model.name
  - optimizer.lr
  - train.batch_size
  - train.tokens_per_task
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
