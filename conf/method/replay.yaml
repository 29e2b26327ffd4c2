# @package _global_
# Experience replay: rehearse a random sample of the earlier tasks' rows at every step.
method:
  _target_: perdure.methods.replay.Replay
  strength: ${perdure.tuned:replay}  # the weight of the stored rows' loss
replay:
  size: ${tuned.replay_size}
