# Add ranks to every LoRA layer when the validation loss stops improving.
defaults: [_plateau, _self_]
_target_: perdure.growth.rank.RankGrowth
amount: 4  # ranks added to a layer at each growth
