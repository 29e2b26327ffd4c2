# A linear layer on the backbone's features, trained with the rest.
_target_: perdure.heads.base.LinearHead
