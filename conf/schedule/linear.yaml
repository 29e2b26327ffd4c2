# A straight line down to the floor.
defaults: [_common, _self_]
_target_: perdure.training.schedules.Linear
