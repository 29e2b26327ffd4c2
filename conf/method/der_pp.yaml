# @package _global_
# Dark Experience Replay++: rehearse stored rows against their labels and their old logits.
method:
  _target_: perdure.methods.der_pp.DarkReplay
  strength: ${perdure.tuned:der_pp}  # α, the weight of the squared error on the stored logits
  beta: ${tuned.der_pp_beta}         # β, the weight of the loss on the stored labels
  top_logits: 64                     # logits stored for each token, by a model that answers in words
replay:
  size: ${tuned.replay_size}
