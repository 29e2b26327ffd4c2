stall_seconds: 3600.0  # a job that makes no progress this long is ended and retried, twice at most; null, never
stop_seconds: 30.0     # that jobs get to save when the sweep is told to stop, before they are killed
