# A small causal transformer with a mixture of experts, trained from scratch with a tokenizer of its own.
_target_: perdure.models.moe.MixtureOfExperts
vocabulary: 512  # byte-level BPE
size: 64         # of the residual stream
blocks: 1
heads: 4
experts: 4
top_k: 2         # experts for each token
expert_size: 64  # feed-forward units in each
context: 64      # tokens in a window
ternary: false   # round the weights of attention and experts to −s, 0 or +s
balance: 0.01    # the weight of the load-balancing loss
l1: 1.0e-5       # and of the sum of those weights' sizes
