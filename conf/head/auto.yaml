# kda in the class scenario, wherever the method and the model allow it, and otherwise linear.
defaults: [_common, _self_]
_target_: perdure.heads.base.LinearHead
