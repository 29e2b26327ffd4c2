# Plain sequential training, with no protection: the lower bound.
_target_: perdure.methods.finetune.FineTune
