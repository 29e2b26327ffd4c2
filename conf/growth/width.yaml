# Add units to every hidden layer or expert when the validation loss stops improving.
defaults: [_plateau, _self_]
_target_: perdure.growth.width.WidthGrowth
amount: 32    # units added to a layer at each growth; an even number
inherit: 1.0  # a factor on the Fisher that the new weights inherit; with 0, no penalty holds them
