# Clip the gradient, and skip steps whose loss or gradient has exploded.
_target_: perdure.training.guard_callback.Guard
max_grad_norm: 1.0         # the gradient is clipped to this; null turns clipping off
max_loss: null             # a step above it is skipped; unset, 3× the larger of the chance-level loss and the task's first 20
max_above_chance: null     # or, in place of that, the chance-level loss plus this
max_consecutive_skips: 50  # this many in a row end the run
