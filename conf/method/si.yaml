# Synaptic Intelligence: a quadratic penalty, weighted by what each weight did to lower the loss.
_target_: perdure.methods.si.SynapticIntelligence
strength: ${perdure.tuned:si}  # λ, the weight of the penalty
damping: ${tuned.si_damping}   # added to the squared distance that a weight moved, by which its importance is divided
