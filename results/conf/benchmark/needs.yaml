# Two digits, then all ten in another permutation, and then those again.
defaults: [_common, _self_]
_target_: needs.Needs
scenario: domain
