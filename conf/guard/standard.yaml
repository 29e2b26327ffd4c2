# Clip the gradient, and skip steps whose loss or gradient has exploded.
_target_: perdure.lightning.guard_callback.Guard
max_grad_norm: 1.0         # the norm that the gradient is clipped to; null turns clipping off
max_loss: null             # skip a step whose loss is above this; unset, 3× the larger of the chance-level loss and the loss of the task's first 20 steps
max_above_chance: null     # skip a step whose loss is this far above the chance-level loss; use it in place of max_loss
max_consecutive_skips: 50  # this many skipped steps in a row end the run
