warmup: 0.0  # the length of a linear warm-up: steps, or if under 1 a share of the task
floor: 0.0   # the lowest learning rate
