# Online EWC: one quadratic penalty, weighted by a Fisher from a pass at each task's end.
defaults: [_fisher, _self_]
_target_: perdure.methods.online_ewc.OnlineEWC
strength: ${perdure.tuned_fisher:online_ewc,${method.space},${method.curvature}}  # λ, the weight of the penalty
gamma: 1.0      # how much of the earlier tasks' Fisher is kept at each task's end
max_rows: null  # in the Fisher's pass; unset, all of the task's training rows
