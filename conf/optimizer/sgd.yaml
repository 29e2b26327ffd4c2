# Stochastic gradient descent with momentum.
_target_: perdure.training.optimizers.SGD
lr: 1.0e-3         # the learning rate, which the schedule then scales
weight_decay: 0.0  # the weight decay of all trained weights
momentum: 0.9      # the decay of the momentum; 0 gives plain gradient descent
