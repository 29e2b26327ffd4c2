# A smooth decay, by gamma over every so many steps.
defaults: [_common, _self_]
_target_: perdure.training.schedules.Exponential
gamma: 0.99  # what the rate is multiplied by
every: 100   # steps over which it falls by gamma
