# Science questions and two sets of maths problems, as prompts and responses.
defaults: [_common, _self_]
_target_: perdure.benchmarks.public.GenerationTasks
