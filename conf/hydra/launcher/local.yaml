# A pool of this machine's GPUs, or of CPU workers. The default.
defaults: [_common, _self_]
_target_: perdure.sweeps.local.LocalLauncher
devices: null       # GPU numbers such as [0,1], or a count; unset, all GPUs, else a worker for each core
jobs_per_device: 1  # jobs that share a device
