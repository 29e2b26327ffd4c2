# CIFAR-100 in ten tasks of ten classes, in the usual order, from data_dir or the hub.
defaults: [_built, _self_]
_target_: perdure.benchmarks.public.Cifar100
scenario: class
classes_per_task: 10
class_order: 1993
