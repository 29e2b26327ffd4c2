# A Slurm job for each job, through Submitit. Needs the `slurm` extra.
defaults: [_common, _self_]
_target_: perdure.sweeps.launchers.on_slurm.SlurmLauncher
partition: null      # the Slurm partition; unset, the cluster's default
timeout_min: 240     # the time limit in minutes; a job that needs longer saves, is requeued and goes on
cpus_per_device: 4   # CPU cores for each of a job's devices
mem_gb: null         # main memory in GB on each node
max_restarts: 20     # how often a job is requeued at its time limit
signal_delay_s: 120  # how long before the time limit a job is told to save
setup: []            # shell lines to run first, such as module loads
sbatch: null         # further options of sbatch, such as {account:lab,qos:long}
poll_seconds: 10.0   # seconds between two checks of the queue
executor: slurm      # slurm; or local, Submitit's own stand-in, which starts all jobs at once on this machine
