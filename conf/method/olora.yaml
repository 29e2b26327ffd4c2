# O-LoRA: a new adapter for each task, kept orthogonal to the frozen earlier ones.
_target_: perdure.methods.olora.OrthogonalLoRA
strength: ${perdure.tuned:olora}  # λ, the weight of the penalty
power: 1.0                        # the power of each overlap in the penalty: 1 as in the authors' code, 2 as in their paper
