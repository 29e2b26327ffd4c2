# A reference: only the heads train.
_target_: perdure.methods.frozen.Frozen
