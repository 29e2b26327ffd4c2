# A reference: one model, trained on all tasks at once.
_target_: perdure.methods.joint.Joint
