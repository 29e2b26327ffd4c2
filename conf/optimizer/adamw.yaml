# AdamW, which with no weight decay is Adam.
_target_: perdure.training.optimizers.AdamW
lr: 1.0e-3           # the learning rate, which the schedule then scales
weight_decay: 0.0    # the weight decay of all trained weights
betas: [0.9, 0.999]  # the decay of the first and the second moment
eps: 1.0e-8          # added to the root of the second moment, for stability
