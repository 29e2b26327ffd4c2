# @package _global_
# ER-ACE: replay in which a new row's softmax is over the classes of its own step. For scenario=class.
method:
  _target_: perdure.methods.er_ace.AsymmetricReplay
  strength: ${perdure.tuned:er_ace}  # the weight of the stored rows' loss
replay:
  size: ${tuned.replay_size}
