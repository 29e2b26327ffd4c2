# @package _global_
# Train all weights.
adapter:
  _target_: perdure.adapters.base.NoAdapter
