# EWC-LoRA: a new adapter for each task, under a diagonal Fisher of the whole weight.
_target_: perdure.methods.ewc_lora.EWCLoRA
strength: ${perdure.tuned:ewc_lora}  # λ, the weight of the penalty
gamma: 1.0            # the share of the earlier tasks' Fisher that is kept when a task ends
labels: observed      # the labels that the Fisher is measured with: sampled from the model, or observed in the data
max_rows: null        # rows of a task that the Fisher is measured on; unset, all of its training rows
max_entries: 1048576  # numbers kept of one layer's Fisher; a larger one is summed in groups of rows
