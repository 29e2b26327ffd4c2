# In closed form: the class mean of highest cosine.
defaults: [_common, _self_]
_target_: perdure.heads.closed_form.NearestMean
