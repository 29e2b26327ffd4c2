# The tasks that were given in Python, as perdure.run(tasks=…) stores them.
defaults: [files, _self_]
_target_: perdure.benchmarks.objects.TaskObjects
