space: ${tuned.space}  # the form of the Fisher: kronecker for two factors on each layer's weight or LoRA update, product on LoRA's update B·A, or factors for a diagonal on each trained tensor
labels: sampled        # the labels that the Fisher is measured with: sampled from the model, or observed in the data
directions: null       # eigenvectors kept of each Kronecker factor, beside its diagonal; unset, as many as its spectrum needs, up to 64 and within 60 MB for all layers
shrinkage: 0.4         # the share of each Kronecker factor G that is spread evenly over all directions; of each X, a quarter of that
curvature: ${tuned.curvature}  # what the Fisher guards: the likelihood of the labels, or the features
calibrate: null        # scale each task's Fisher so that a strength of 20 predicts its loss; unset, for Kronecker factors of the labels, unless they are a moving average
