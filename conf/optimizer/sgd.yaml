# Stochastic gradient descent with momentum.
_target_: perdure.training.optimizers.SGD
lr: 1.0e-3         # the learning rate, which the schedule starts from
weight_decay: 0.0  # of all trained weights
momentum: 0.9      # 0 for plain descent
