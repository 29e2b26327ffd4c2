# Learning without Forgetting: distil the last task's model on the new task's rows.
_target_: perdure.methods.lwf.LearningWithoutForgetting
strength: ${perdure.tuned:lwf}  # λ, the weight of the penalty
temperature: 2.0                # the temperature of the teacher's and the student's softmax
softmax: ${tuned.lwf_softmax}   # with scenario=class, whether the softmax is over the old classes alone, or over all that are seen
