# A smooth decay, by gamma over every so many steps.
defaults: [_common, _self_]
_target_: perdure.training.schedules.Exponential
gamma: 0.99  # the factor by which the learning rate falls
every: 100   # steps over which it falls by gamma
