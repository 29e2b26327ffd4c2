# Also report to Weights & Biases; offline if nobody is logged in.
_target_: perdure.tracking.config.WeightsAndBiases
project: perdure     # the W&B project
entity: null         # the W&B user or team; unset, your default
tags: []             # tags for each W&B run
mode: auto           # auto goes online if you are logged in, and offline never does
artifact: false      # also upload the last adapter
wait_seconds: 120.0  # how long a finished run waits for W&B; `perdure sync` sends what is left
