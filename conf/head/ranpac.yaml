# In closed form: ridge regression on a wide random projection of the features.
defaults: [_common, _self_]
_target_: perdure.heads.closed_form.RanPAC
width: 2048  # of the projection; the sums take 16 × width² bytes
ridge: null  # its strength; unset, chosen on a fifth of the training rows
