# The same rate throughout.
defaults: [_common, _self_]
_target_: perdure.training.schedules.Constant
