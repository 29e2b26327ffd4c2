# Every combination of the listed values. The default.
_target_: perdure.sweeps.sweeper.Grid
params: null  # KEY: VALUES, as on the command line, which wins
cases: null   # a list of such tables, for a grid each
