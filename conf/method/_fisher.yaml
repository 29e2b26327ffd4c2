space: ${tuned.space}  # kronecker, product or factors
labels: sampled        # from the model; or observed, for the empirical Fisher
directions: 16         # kept of each Kronecker factor, beside its diagonal
