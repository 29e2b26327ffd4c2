# @package _global_
# A-GEM: remove the part of each gradient that would raise the loss on stored rows.
method:
  _target_: perdure.methods.agem.AveragedGEM
replay:
  size: ${tuned.replay_size}
