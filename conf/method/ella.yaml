# ELLA: a new adapter for each task, kept off the entries where the earlier updates are large.
_target_: perdure.methods.ella.ELLA
strength: ${perdure.tuned:ella}  # λ, the weight of the penalty
