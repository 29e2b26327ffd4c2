# Super-NaturalInstructions: the tasks in data_dir's superni/, scored by ROUGE-L.
defaults: [_common, _self_]
_target_: perdure.benchmarks.public.SuperNI
