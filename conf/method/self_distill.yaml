# Keep a language model close to the untuned one on unlabelled text, by a KL term.
_target_: perdure.methods.self_distill.SelfDistillation
strength: ${perdure.tuned:self_distill}  # λ, the weight of the penalty
path: null        # a file of text or of conversations to distil on; unset, each batch's own prompts
temperature: 1.0  # the temperature of the teacher's and the student's softmax
max_tokens: 256   # token positions in each batch at which the tuned and the untuned model are compared
