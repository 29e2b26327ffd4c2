format: 3
seed: 0
out: /moved/updated_sums
data_dir: null
init_from: /moved/whole/updated_sums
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
  scenario: class
  train_logits: seen
  repeated_labels: shared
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
  path: /moved/inputs/march.csv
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
  test_fraction: 0.1
stream:
  _target_: perdure.streams.epochs.Epochs
model:
  _target_: perdure.models.mlp.MLP
  hidden: []
  input_mean: null
  input_std: null
  pretrain_steps: 0
  pretrain_lr: 0.001
  pretrain_batch_size: 64
  bias: true
  init: default
adapter:
  _target_: perdure.adapters.base.NoAdapter
head:
  _target_: perdure.heads.closed_form.KernelDiscriminant
  align: false
  drift: true
  keep_training: if_better
  shrinkage: null
  width: 8
  nonlinear: true
objective:
  _target_: perdure.objectives.auto.Auto
  beta: null
  group_size: null
  reward: null
method:
  _target_: perdure.methods.frozen.Frozen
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
update:
  task: march
choices:
  experiment: none
  benchmark: files
  stream: none
  model: mlp
  adapter: none
  head: kda
  objective: auto
  method: frozen
  growth: none
  guard: standard
  optimizer: adamw
  schedule: cosine
  tracker: none
learned:
  tasks:
  - name: first
    labels:
    - insect
    - insect
    - ''
    columns:
      features: '{size} {age} {region} {big} {north}'
    objective:
      kind: classification
    transform:
      pad: 0
      degrees: 0.0
      order: null
      white: null
  - name: second
    labels:
    - doe
    - elk
    - fox
    columns:
      features: '{size} {age} {region} {big} {north}'
    objective:
      kind: classification
    transform:
      pad: 0
      degrees: 0.0
      order: null
      white: null
  heads:
    first:
    - insect
    - ''
    - ''
    second:
    - doe
    - elk
    - fox
  shape:
    inputs: table
    features: 5
    outputs: classes
    shared_outputs: null
    table:
      version: 1
      columns:
      - name: size
        is_number: true
        values: []
        room: 0
        mean: 16.691076278686523
        factor: 0.12170301160430616
        gaps: false
        decimal_mark: .
      - name: age
        is_number: true
        values: []
        room: 0
        mean: 102.4816665649414
        factor: 0.3653311545676696
        gaps: true
        decimal_mark: .
      - name: region
        is_number: false
        values:
        - east
        - north
        - south
        room: 7
        mean: 0.0
        factor: 0.0
        gaps: false
        decimal_mark: null
      - name: big
        is_number: true
        values: []
        room: 0
        mean: 0.5230769515037537
        factor: 2.002133586809513
        gaps: false
        decimal_mark: .
      - name: north
        is_number: true
        values: []
        room: 0
        mean: 0.2769230902194977
        factor: 2.234746033560718
        gaps: false
        decimal_mark: .
  fingerprints:
    first: 2bd96b52f54f0b3e
    second: 6d03ea383d51e09a
  sources:
  - 2bd96b52f54f0b3e
  - 6d03ea383d51e09a
  unscorable: []
  beyond_peft: []
user_settings:
  given: []
  ignored: {}
  automatic:
    benchmark:
      train_logits: auto
gate:
  path: /moved/inputs/gate.csv
  max_drop: 1.0
labels:
  rename:
    bee: insect
    ant: insect
  retire:
  - cow
former_labels:
  bee: insect
  ant: insect
  cow: null
