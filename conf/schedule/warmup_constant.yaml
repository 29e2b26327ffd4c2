# A linear warm-up, then the same rate.
defaults: [_common, _self_]
_target_: perdure.training.schedules.WarmupConstant
warmup: 0.1
