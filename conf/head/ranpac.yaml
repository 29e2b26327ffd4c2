# In closed form: ridge regression on a wide random projection of the features.
defaults: [_common, _self_]
_target_: perdure.heads.closed_form.RanPAC
width: 2048  # features after the random projection; the stored sums take 16 × width² bytes
ridge: null  # the strength of the ridge regression; unset, it is chosen on a fifth of the training rows
keep_training: always  # always, or if_better to undo a task's training of the backbone unless the validation rows gain by it
