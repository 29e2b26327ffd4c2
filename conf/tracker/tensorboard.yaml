# Also write the curves for TensorBoard, into tensorboard/ in the run's folder.
_target_: perdure.tracking.config.TensorBoard
