# A reference: all tasks at once, the upper bound for one model.
_target_: perdure.methods.joint.Joint
