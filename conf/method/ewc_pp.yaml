# EWC++: a quadratic penalty, weighted by a Fisher from a sample of each task's rows.
defaults: [_fisher, _self_]
_target_: perdure.methods.ewc_pp.EWCPlusPlus
strength: ${perdure.tuned_fisher:ewc_pp,${method.space},${method.curvature}}  # λ, the weight of the penalty
gamma: 1.0      # the share of the earlier tasks' Fisher that is kept when a task ends
decay: null     # the decay of a moving average of the Fisher, for each example that is measured; unset, 0.999
every: null     # steps between two of its measurements; unset, 10. With neither key, Kronecker factors come from a pass at the task's end, except on a stream
max_rows: null  # rows of a task that the Fisher is measured on; unset, 8% of those trained on, from 96 to 1,024
