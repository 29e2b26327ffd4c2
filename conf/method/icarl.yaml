# @package _global_
# iCaRL: distil the last model, keep exemplars by herding, and classify by their means. For scenario=class.
method:
  _target_: perdure.methods.icarl.ICaRL
replay:
  size: ${tuned.replay_size}
