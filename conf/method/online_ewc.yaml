# Online EWC: one quadratic penalty, weighted by a Fisher from a pass at each task's end.
defaults: [_fisher, _self_]
_target_: perdure.methods.online_ewc.OnlineEWC
strength: ${perdure.tuned_fisher:online_ewc,${method.space},${method.curvature}}  # λ, the weight of the penalty
gamma: 1.0      # the share of the earlier tasks' Fisher that is kept when a task ends
max_rows: null  # rows of a task that the Fisher is measured on; unset, all of its training rows
space: ${tuned.ewc_space}
