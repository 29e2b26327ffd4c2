# Cross-entropy on labels and tokens, and squared error on numbers.
_target_: perdure.objectives.supervised.Supervised
