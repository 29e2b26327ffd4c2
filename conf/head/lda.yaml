# In closed form: linear discriminant analysis, with class means and one shared covariance.
defaults: [_common, _self_]
_target_: perdure.heads.closed_form.LinearDiscriminant
shrinkage: 0.5  # how far the covariance is shrunk towards a multiple of the identity, from 0 to 1
