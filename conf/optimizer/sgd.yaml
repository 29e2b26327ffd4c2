# Stochastic gradient descent with momentum.
_target_: perdure.training.optimizers.SGD
lr: 1.0e-3
weight_decay: 0.0
momentum: 0.9
