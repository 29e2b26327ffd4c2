# Four of O-LoRA's fifteen text tasks; benchmark.order takes any of them, or olora1 to olora4.
defaults: [_common, _self_]
_target_: perdure.benchmarks.public.TextTasks
