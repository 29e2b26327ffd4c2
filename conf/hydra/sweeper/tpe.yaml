# A search with Optuna's TPE, steered by a validation metric. Needs the `tpe` extra.
_target_: perdure.sweeps.tpe.TPE
params: null       # KEY: interval(A,B), tag(log,interval(A,B)), int(interval(A,B)), range(A,B) or A,B,C
trials: 20         # settings to try
metric: average    # any metric of result.json, always on validation data
parallel: null     # jobs at once; unset, as many as the launcher has room for
startup_trials: 8  # drawn at random, before the model steers
seed: 0            # of the search
share: true        # jobs do what they have in common once: pretraining, untrained scores, task 1
