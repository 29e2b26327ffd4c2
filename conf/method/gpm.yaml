# Gradient Projection Memory: step only in the input directions that earlier tasks have not used.
_target_: perdure.methods.gpm.GradientProjectionMemory
threshold: ${perdure.tuned:gpm}  # the share of a task's input energy that is protected: one number, or a list with one for each layer
max_rows: 300                    # rows of a task that its inputs are measured on; null, all of them
