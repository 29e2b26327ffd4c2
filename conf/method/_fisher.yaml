space: ${tuned.space}  # kronecker, product or factors
labels: sampled        # for the Fisher: sampled from the model, or observed
directions: 16         # eigenvectors kept of each Kronecker factor, beside its diagonal
curvature: ${tuned.curvature}  # what the Fisher guards: the likelihood of the labels, or the features
