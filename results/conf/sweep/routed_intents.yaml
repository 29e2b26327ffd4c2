# @package _global_
# The text benchmark with no task's name in its prompt. Only `separate` is still told the task.
benchmark:
  prompt: "{text}\nintent:"
hydra:
  sweeper:
    params: {experiment: intents, seed: "0,1,2", method: "routed,separate"}
