stall_seconds: 3600.0  # a job that makes no progress for this long is ended and retried, twice at most; null turns that off
stop_seconds: 30.0     # the time that jobs get to save when the sweep is stopped, before they are killed
