_target_: x
