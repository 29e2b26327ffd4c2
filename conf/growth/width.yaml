# Add units to every hidden layer or expert when the validation loss stops improving.
defaults: [_plateau, _self_]
_target_: perdure.growth.width.WidthGrowth
amount: 32    # units added each time; even
inherit: 1.0  # multiplies the Fisher that the new weights inherit; 0 leaves them free
