# Take every step as it comes.
_target_: perdure.training.guard_callback.NoGuard
