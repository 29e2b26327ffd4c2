# MNIST turned by a random angle for each of twenty tasks.
defaults: [_built, _self_]
_target_: perdure.benchmarks.public.RotatedMnist
scenario: domain
n_tasks: 20
builder: rotate
random_angles: true
