# Every combination of the listed values. The default.
_target_: perdure.sweeps.sweeper.Grid
params: null  # KEY: VALUES, as on the command line, which wins
