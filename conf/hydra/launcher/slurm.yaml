# A Slurm job for each job, through Submitit. Needs the `slurm` extra.
defaults: [_common, _self_]
_target_: perdure.sweeps.on_slurm.SlurmLauncher
partition: null      # unset, the cluster's default
timeout_min: 240     # a job that needs longer saves, is requeued and goes on
cpus_per_device: 4   # cores for each of a job's devices
mem_gb: null         # for each node
max_restarts: 20     # after time-outs
signal_delay_s: 120  # how long before the time limit a job is told to save
setup: []            # shell lines to run first, such as module loads
sbatch: null         # further options, such as {account:lab,qos:long}
poll_seconds: 10.0   # between two looks at the queue
executor: slurm      # slurm; or local, Submitit's own stand-in, which starts all jobs at once on this machine
