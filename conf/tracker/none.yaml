# Results stay in the run's folder.
_target_: perdure.tracking.config.Tracker
