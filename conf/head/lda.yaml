# In closed form: linear discriminant analysis, with class means and one shared covariance.
defaults: [_common, _self_]
_target_: perdure.heads.closed_form.LinearDiscriminant
shrinkage: null  # how far the covariance is shrunk towards a multiple of the identity, from 0 to 1; unset, it is chosen by the likelihood of the training labels
keep_training: always  # always, or if_better to undo a task's training of the backbone unless the validation rows gain by it
