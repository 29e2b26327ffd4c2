warmup: 0.0  # a linear rise, in steps or if under 1 as a share of the task
floor: 0.0   # the lowest learning rate
