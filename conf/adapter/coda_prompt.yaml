# @package _global_
# CODA-Prompt: a frozen transformer, and attention prefixes that are mixed from components. Each task adds some.
adapter:
  _target_: perdure.adapters.prompts.CodaPrompt
  pool: 100                # components, for all tasks together
  length: 8                # of a prefix: half keys and half values
  layers: [0, 1, 2, 3, 4]  # whose attention gets one
  per_task: null           # components that a task adds; unset, the pool is divided evenly
  orthogonality: 0.0       # the weight of a penalty on their overlap; they start orthogonal
tuned:
  space: factors  # the other spaces describe a LoRA update
