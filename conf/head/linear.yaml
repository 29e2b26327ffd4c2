# A linear layer on the backbone's features, trained with the rest.
defaults: [_common, _self_]
_target_: perdure.heads.base.LinearHead
