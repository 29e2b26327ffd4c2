# scikit-learn's 8×8 digits, with the pixels permuted anew for each task. No download.
defaults: [_common, _self_]
_target_: perdure.benchmarks.digits.PermutedDigits
scenario: domain
