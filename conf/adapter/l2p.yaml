# @package _global_
# Learning to Prompt: a frozen transformer, and a pool of prompts from which each row picks a few.
adapter:
  _target_: perdure.adapters.prompts.L2P
  pool: 10   # prompts
  length: 5  # tokens in each
  top: 5     # how many a row gets
  pull: 0.1  # the weight of the term that pulls their keys towards its query
tuned:
  space: factors  # the other spaces describe a LoRA update
