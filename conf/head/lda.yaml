# In closed form: linear discriminant analysis, with class means and one shared covariance.
defaults: [_common, _self_]
_target_: perdure.heads.closed_form.LinearDiscriminant
shrinkage: 0.5  # of the covariance, towards a multiple of the identity
