# A grid whose worse settings, on validation data, are stopped after the first tasks.
_target_: perdure.sweeps.halving.Halving
params: null      # KEY: VALUES, as on the command line, which wins
cases: null       # a list of tables like params, for a grid each
keep: [0.5, 0.1]  # the share of all settings that goes on at each cut
after: null       # the number of tasks before each cut; unset, a fifth of them, then two fifths, and so on
share: true       # jobs do what they have in common once: pretraining, untrained scores, task 1
