# An adapter for each task, all merged into one.
_target_: perdure.methods.merge.Merge
rule: average  # how adapters are merged: average, weighted, task_arithmetic, slerp, ties, dare, magmax or fisher
weights: null  # the weights of the tasks' updates: one number for all, or a list; unset, 1
density: null  # the share of entries that ties and dare keep; unset, 0.5
t: null        # how far slerp goes from the merge so far towards task k; unset, 1/k
rank: null     # the highest rank of the merged adapter; unset, the sum of the tasks' ranks
