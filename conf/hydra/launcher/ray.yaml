# A Ray task for each job. Needs the `ray` extra.
defaults: [_common, _self_]
_target_: perdure.sweeps.on_ray.RayLauncher
address: null       # of a running cluster, or auto; unset, Ray starts on this machine
cpus_per_device: 1  # cores for each of a job's devices
jobs_per_device: 1  # jobs that share a device
max_restarts: 10    # after a pre-emption or the loss of a node
