# A multilayer perceptron on rows of numbers.
_target_: perdure.models.mlp.MLP
hidden: [256, 256]
pretrain_steps: 0  # on the benchmark's pretraining data, before the first task
pretrain_lr: 1.0e-3
pretrain_batch_size: 64
