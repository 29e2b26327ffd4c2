# A small causal transformer with a mixture of experts, trained from scratch with a tokenizer of its own.
_target_: perdure.models.moe.MixtureOfExperts
vocabulary: 512  # tokens of byte-level BPE
size: 64         # of the residual stream
blocks: 1        # to start with
heads: 4         # of attention
experts: 4       # in each block
top_k: 2         # experts for each token
expert_size: 64  # feed-forward units in each expert
context: 64      # tokens in a window
ternary: false   # round the weights of attention and experts to −s, 0 or +s
balance: 0.01    # the weight of the load-balancing loss
l1: 1.0e-5       # the weight of the sum of attention's and experts' weight sizes
