# Regression onto a known 4→8 linear map plus a known low-rank update.
defaults: [_common, _self_]
_target_: perdure.benchmarks.linear_update.LinearUpdate
scenario: domain
