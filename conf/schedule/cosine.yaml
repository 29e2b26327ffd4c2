# Half a cosine down to the floor.
defaults: [_common, _self_]
_target_: perdure.training.schedules.Cosine
