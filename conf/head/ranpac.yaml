# In closed form: ridge regression on a wide random projection of the features.
defaults: [_common, _self_]
_target_: perdure.heads.closed_form.RanPAC
width: 2048  # features after the random projection; the stored sums take 16 × width² bytes
ridge: null  # the strength of the ridge regression; unset, it is chosen on a fifth of the training rows
