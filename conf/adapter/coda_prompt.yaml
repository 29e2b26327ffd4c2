# @package _global_
# CODA-Prompt: a frozen transformer, and attention prefixes that are mixed from components. Each task adds some.
adapter:
  _target_: perdure.adapters.prompts.CodaPrompt
  pool: 100                # prompt components, for all tasks together
  length: 8                # the length of an attention prefix, of which half is keys and half is values
  layers: [0, 1, 2, 3, 4]  # the blocks whose attention gets a prefix, counted from 0
  per_task: null           # components that a task adds; unset, the pool is divided evenly
  orthogonality: 0.0       # the weight of a penalty on the overlap of the components, which start orthogonal
tuned:
  space: factors  # the other spaces describe a LoRA update
