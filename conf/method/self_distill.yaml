# Keep a language model close to the untuned one on unlabelled text, by a KL term.
_target_: perdure.methods.self_distill.SelfDistillation
strength: ${perdure.tuned:self_distill}  # λ, the weight of the penalty
path: null        # a file of text or of conversations; unset, each batch's own prompts
temperature: 1.0  # of both softmaxes
max_tokens: 256   # positions of each batch's texts at which the two are compared
