# In closed form: the class mean of highest cosine.
defaults: [_common, _self_]
_target_: perdure.heads.closed_form.NearestMean
keep_training: always  # always, or if_better to undo a task's training of the backbone unless the validation rows gain by it
