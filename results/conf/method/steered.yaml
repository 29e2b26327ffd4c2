# EWC++ with a steered strength. It needs results/ on PYTHONPATH, and cannot be resumed within a task.
_target_: steered.Steered
strength: 20.0  # where λ starts
budget: 0.01    # nats
