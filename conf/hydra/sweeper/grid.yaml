# Every combination of the listed values. The default.
_target_: perdure.sweeps.sweeper.Grid
params: null  # KEY: VALUES, as on the command line, which wins
cases: null   # a list of tables like params, for a grid each
share: true   # jobs do what they have in common once: pretraining, untrained scores, task 1
