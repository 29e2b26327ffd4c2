# Add a layer or a block when the validation loss stops improving.
defaults: [_plateau, _self_]
_target_: perdure.growth.depth.DepthGrowth
init: identity  # identity, which leaves the outputs as they are; or clone, a plain copy of the last block
train: whole    # whole; or lora, frozen under a LoRA of its own
inherit: 1.0    # multiplies the Fisher that the new weights inherit; 0 leaves them free
