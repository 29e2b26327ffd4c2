# MNIST with the pixels permuted anew for each of ten tasks.
defaults: [_built, _self_]
_target_: perdure.benchmarks.public.PermutedMnist
scenario: domain
n_tasks: 10
builder: permute
pad: 2
