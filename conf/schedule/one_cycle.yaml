# Up to a peak, then down to the floor.
defaults: [_common, _self_]
_target_: perdure.training.schedules.OneCycle
peak: ${tuned.peak}  # set, the rate rises to it from optimizer.lr; unset, to optimizer.lr from a 25th of that
rise: 0.3   # the share of the steps spent rising
