align: false  # for linear and cosine: after each task, retrain the heads together on samples of the stored class Gaussians
drift: true   # when the backbone trains, correct the stored sums of a closed-form or aligned head for the drift of the features
