# A grid whose worse settings, on validation data, are stopped after the first tasks.
_target_: perdure.sweeps.search.halving.Halving
params: null      # the values to sweep, as KEY: VALUES in the command line's syntax; the command line overrides them
cases: null       # a list of tables like params, each of which makes a grid of its own
keep: [0.5, 0.1]  # for each cut, the share of all settings that goes on
after: null       # for each cut, the tasks that are learned before it; unset, a fifth of them, then two fifths, and so on
share: true       # do once what jobs have in common: pretraining, the untrained scores and the first task
