# A Ray task for each job. Needs the `ray` extra.
defaults: [_common, _self_]
_target_: perdure.sweeps.launchers.on_ray.RayLauncher
address: null       # the address of a running Ray cluster, or auto; unset, Ray starts on this machine
cpus_per_device: 1  # CPU cores for each of a job's devices
jobs_per_device: 1  # jobs that run on one device at the same time
max_restarts: 10    # how often a job is restarted after a pre-emption or the loss of a node
