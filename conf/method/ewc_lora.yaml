# EWC-LoRA: a new adapter for each task, under a diagonal Fisher of the whole weight.
_target_: perdure.methods.ewc_lora.EWCLoRA
strength: ${perdure.tuned:ewc_lora}  # λ, the weight of the penalty
gamma: 1.0            # how much of the earlier tasks' Fisher is kept at each task's end
labels: observed      # for the Fisher: observed, or sampled from the model
max_rows: null        # in the Fisher's pass; unset, all of the task's training rows
max_entries: 1048576  # numbers kept of one layer's Fisher; a larger one is summed in groups of rows
