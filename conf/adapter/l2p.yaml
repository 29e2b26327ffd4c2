# @package _global_
# Learning to Prompt: a frozen transformer, and a pool of prompts from which each row picks a few.
adapter:
  _target_: perdure.adapters.prompts.L2P
  pool: 10   # prompts in the pool
  length: 5  # tokens in each prompt
  top: 5     # prompts that each row gets
  pull: 0.1  # the weight of the loss that pulls the chosen prompts' keys towards the row's query
tuned:
  space: factors  # the other spaces describe a LoRA update
