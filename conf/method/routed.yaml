# An adapter for each task, and a closed-form router that picks one for each row, so that no task need be named.
_target_: perdure.methods.routed.Routed
width: 2048  # the router's random features; its sums take 16 bytes times the square of this
