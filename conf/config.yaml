defaults:
  - _self_
  - _hydra
  - benchmark: digits
  - model: hf
  - adapter: lora
  - head: linear
  - method: ewc_pp
  - growth: none
  - guard: standard
  - optimizer: adamw
  - schedule: cosine
  - tracker: none
  - experiment: digits
  - preset: null
  - sweep: null

seed: 0          # of the first weights, the batches, dropout and sampled labels
out: null        # the output folder; unset, a new one under results/runs/
data_dir: null   # local copies of benchmark data; unset, data comes from the hub
init_from: null  # a finished run to continue with further tasks
callbacks: []    # your own Lightning callbacks, each a _target_ with its arguments
per_task: null   # by task name, the settings that differ for it: +per_task.NAME.train.epochs=5

train:
  epochs: 3              # over each task
  steps_per_task: null   # when set, it replaces epochs
  batch_size: 16         # rows in a batch, over all devices together
  accumulate: 1          # batches in one step
  eval_batch_size: 64    # rows scored at once
  validate_every: null   # steps; unset, once an epoch
  patience: null         # end a task after this many validations in a row without a lower loss
  restore_best: false    # end each task on its best weights, not its last
  keep_optimizer: false  # carry the optimiser's moments from task to task
  open_ended: false      # train one task until growth is used up, max_seconds have passed or a signal comes
  max_seconds: null      # of training, in an open-ended run
  group_by_length: true  # batch texts of similar length together, for less padding
  pack: false            # run a causal model's rows end to end, without padding; batches are then random
  cache_prefix: true     # keep what the frozen start of a backbone makes of each row, in up to 1 GB

replay:
  size: 0           # rows of earlier tasks to keep and rehearse, beside any method
  balanced: false   # give each class an equal share of them
  batch_size: null  # rehearsed at each step; unset, as many as a step has of its own

evaluation:
  every_n_steps: null   # also score the earlier tasks this often within a task, for the worst case
  future_tasks: true    # score tasks before they are learned, for forward transfer
  max_new_tokens: null  # of a generated answer; unset, as many as the task's longest response has
  predictions: false    # save the answer to every test row after each task

probes:                 # sets that a language model is scored on, and never trained on
  path: null            # a folder with a folder for each, which holds a test.*
  max_rows: null        # of each, from its start
  metric: accuracy      # for multiple choice: accuracy or accuracy_norm
  chat_template: false  # put each prompt into the model's chat template
  lm_eval: null         # tasks of lm-evaluation-harness, by name or by their YAML files
  shots: null           # solved examples in the prompts of those; unset, each task's own number

trainer:
  accelerator: auto    # auto, cpu or gpu
  devices: 1           # for one run, on each node
  num_nodes: 1         # machines
  strategy: ddp        # with several devices: ddp, or fsdp to shard the frozen base over them
  precision: 32-true   # 32-true, bf16-mixed, or bf16-true, which also stores the frozen base in bf16
  deterministic: true  # on a GPU, use only kernels that repeat to the bit
  compile: false       # torch.compile the training pass
  workers: null        # processes that decode and augment images for each device; unset, up to 8 for a GPU and none for a CPU

checkpoint:
  every_n_steps: null   # steps between checkpoints; when set, it replaces every_seconds
  every_seconds: 300.0  # between checkpoints; one is also written after each task

online:                    # for `perdure adapt`
  threshold: 0.3           # an example of lower quality is skipped
  queue: 64                # examples that `submit` holds; with 0 it learns at once
  consolidate_every: 1000  # examples; null, only on start_task()
  schedule_steps: 1000     # the length that the schedule runs over, before it starts again
  seed: ${seed}            # for dropout and sampled labels

# What the methods look their own settings up in. An experiment overlays this table and never sets
# method.strength, which would mistune whichever other method the command line chose. In place of a number,
# a table by scenario will do: {class: 10, other: 100}.
tuned:
  space: kronecker
  curvature: labels
  classes_per_task: null
  peak: null
  replay_size: 500
  ewc_pp: {kronecker: 100.0, product: 2000.0, factors: 1000.0}
  ewc: {kronecker: 100.0, product: 2000.0, factors: 1000.0}
  online_ewc: {kronecker: 100.0, product: 2000.0, factors: 1000.0}
  features: {kronecker: 0.02, product: 0.4, factors: 0.2}  # for all three, with method.curvature=features
  si: 1.0
  si_damping: 0.1
  lwf: 1.0
  lwf_softmax: old
  olora: 0.05
  ewc_lora: 100.0
  n_lora: 1.0e-3
  ella: 100.0
  inflora: 0.95
  gpm: 0.97
  replay: 1.0
  er_ace: 1.0
  der_pp: 0.5
  der_pp_beta: 0.5
  self_distill: 1.0
