"""Where a sweep's jobs run: on this machine, on Ray or on Slurm."""
