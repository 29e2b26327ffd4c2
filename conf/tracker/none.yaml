# Results stay in the run's folder.
_target_: perdure.results.tracking.config.Tracker
