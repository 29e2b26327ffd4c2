# EWC++: a quadratic penalty, weighted by a Fisher that is averaged during training.
defaults: [_fisher, _self_]
_target_: perdure.methods.ewc_pp.EWCPlusPlus
strength: ${perdure.tuned_fisher:ewc_pp,${method.space},${method.curvature}}  # λ, the weight of the penalty
gamma: 1.0    # how much of the earlier tasks' Fisher is kept at each task's end
decay: 0.999  # of the moving average, per example measured
every: 10     # steps between measurements
