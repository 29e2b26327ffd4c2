# A pool of this machine's GPUs, or of CPU workers. The default.
defaults: [_common, _self_]
_target_: perdure.sweeps.launchers.local.LocalLauncher
devices: null       # the GPUs to use, such as [0,1], or their number; unset, all GPUs, or without one a worker for each core
jobs_per_device: 1  # jobs that run on one device at the same time
