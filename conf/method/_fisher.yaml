space: ${tuned.space}  # the form of the Fisher: kronecker for two factors on each layer's weight or LoRA update, product on LoRA's update B·A, or factors for a diagonal on each trained tensor
labels: sampled        # the labels that the Fisher is measured with: sampled from the model, or observed in the data
directions: 16         # eigenvectors kept of each Kronecker factor, beside its diagonal
curvature: ${tuned.curvature}  # what the Fisher guards: the likelihood of the labels, or the features
