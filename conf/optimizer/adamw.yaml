# AdamW, which with no weight decay is Adam.
_target_: perdure.training.optimizers.AdamW
lr: 1.0e-3
weight_decay: 0.0
betas: [0.9, 0.999]
eps: 1.0e-8
