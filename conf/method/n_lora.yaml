# N-LoRA: a new adapter for each task, with an L1 penalty on its update.
_target_: perdure.methods.n_lora.NonCollidingLoRA
strength: ${perdure.tuned:n_lora}  # λ, the weight of the penalty
product: update                    # what the L1 penalty is on: update for B·A, as in the paper, or reversed for A·B, as in the authors' code
