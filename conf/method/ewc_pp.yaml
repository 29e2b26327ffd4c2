# EWC++: a quadratic penalty, weighted by a Fisher that is averaged during training.
_target_: perdure.methods.ewc_pp.EWCPlusPlus
strength: ${oc.select:tuned.ewc_pp.${method.space},0}
space: ${tuned.space}  # kronecker, product or factors
labels: sampled        # from the model; or observed, for the empirical Fisher
gamma: 1.0             # how much of the earlier tasks' Fisher is kept at each task's end
decay: 0.999           # of the moving average, per example measured
every: 10              # steps between measurements
directions: 16         # kept of each Kronecker factor, beside its diagonal
