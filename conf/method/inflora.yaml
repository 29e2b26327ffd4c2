# InfLoRA: a new adapter for each task, whose A is fixed to input directions that earlier tasks have not used.
_target_: perdure.methods.inflora.InterferenceFreeLoRA
threshold: ${perdure.tuned:inflora}  # the share of the first task's input energy that is protected; it rises towards 1
power: 2.0                           # the power of a direction's variance that counts as its energy: 2 as in the authors' code, 1 as in their paper
max_rows: null                       # rows of a task that its inputs are measured on; null, all of them
