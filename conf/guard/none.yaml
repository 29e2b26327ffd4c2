# Take every step as it comes.
_target_: perdure.lightning.guard_callback.NoGuard
