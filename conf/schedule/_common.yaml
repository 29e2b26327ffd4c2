warmup: 0.0  # steps, or if under 1 a share of the task
floor: 0.0   # the lowest learning rate
