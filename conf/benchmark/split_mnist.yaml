# MNIST as five tasks of two digits each.
defaults: [_built, _self_]
_target_: perdure.benchmarks.public.Mnist
n_tasks: 5
pad: 2
