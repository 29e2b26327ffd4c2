# A multilayer perceptron on rows of numbers or pixels.
_target_: perdure.models.mlp.MLP
hidden: [256, 256]       # units in each hidden layer
input_mean: 0.0          # inputs become (x − mean) / std; pixels start from 0 to 1
input_std: 1.0           # see input_mean
pretrain_steps: 0        # on the benchmark's pretraining data, before the first task
pretrain_lr: 1.0e-3      # of Adam, in pretraining
pretrain_batch_size: 64  # rows in a step of pretraining
bias: true               # whether its layers have biases
init: default            # PyTorch's; or xavier, for Glorot's uniform weights and zero biases
