align: false  # for linear and cosine: after each task, retrain the heads together on samples of the stored class Gaussians
drift: true   # move the stored sums of a closed-form or aligned head with the features, when the backbone trains
