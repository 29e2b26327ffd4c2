# @package _global_
# Train all weights.
adapter:
  _target_: perdure.adapters.base.NoAdapter
tuned:
  space: factors  # the other spaces describe a LoRA update
