# The model keeps its size.
_target_: perdure.growth.callback.NoGrowth
