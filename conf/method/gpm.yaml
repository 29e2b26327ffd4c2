# Gradient Projection Memory: step only in the input directions that earlier tasks have not used.
_target_: perdure.methods.gpm.GradientProjectionMemory
threshold: ${perdure.tuned:gpm}  # the share of a task's input energy that is protected; or a list, by layer
max_rows: 300                    # of a task, that its inputs are measured on; null, all
