# Up to a peak, then down to the floor.
defaults: [_common, _self_]
_target_: perdure.training.schedules.OneCycle
peak: ${tuned.peak}  # the highest rate, reached from optimizer.lr; unset, the peak is optimizer.lr and the start a 25th of it
rise: 0.3   # the share of the steps spent rising
