# EWC++: a quadratic penalty, weighted by a Fisher that is averaged during training.
defaults: [_fisher, _self_]
_target_: perdure.methods.ewc_pp.EWCPlusPlus
strength: ${perdure.tuned_fisher:ewc_pp,${method.space},${method.curvature}}  # λ, the weight of the penalty
gamma: 1.0    # the share of the earlier tasks' Fisher that is kept when a task ends
decay: 0.999  # the decay of the Fisher's moving average, for each example that is measured
every: 10     # steps between two measurements of the Fisher
