# O-LoRA: a new adapter for each task, kept orthogonal to the frozen earlier ones.
_target_: perdure.methods.olora.OrthogonalLoRA
strength: ${perdure.tuned:olora}  # λ, the weight of the penalty
power: 1.0                        # of each overlap: 1 as in its authors' code, 2 as in their paper
