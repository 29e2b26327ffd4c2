# Each task in shuffled epochs.
_target_: perdure.streams.epochs.Epochs
