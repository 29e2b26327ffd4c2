# Every combination of the listed values. The default.
_target_: perdure.sweeps.search.sweeper.Grid
params: null  # the values to sweep, as KEY: VALUES in the command line's syntax; the command line overrides them
cases: null   # a list of tables like params, each of which makes a grid of its own
share: true   # do once what jobs have in common: pretraining, the untrained scores and the first task
