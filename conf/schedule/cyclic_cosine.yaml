# A cosine that starts again every cycle.
defaults: [_common, _self_]
_target_: perdure.training.schedules.CyclicCosine
cycle: 500  # steps in a cycle
