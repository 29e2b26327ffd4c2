# Also report to Weights & Biases; offline if nobody is logged in.
_target_: perdure.tracking.config.WeightsAndBiases
project: perdure     # in W&B
entity: null         # unset, your default
tags: []             # for each run
mode: auto           # auto, or offline
artifact: false      # send the last adapter too
wait_seconds: 120.0  # at the run's end, for W&B to finish; `perdure sync` sends what is left
