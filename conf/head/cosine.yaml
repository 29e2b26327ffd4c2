# A trained layer whose logits are cosines, so that no class wins by the size of its weights.
defaults: [_common, _self_]
_target_: perdure.heads.base.CosineHead
scale: 16.0  # the factor that turns cosines into logits
