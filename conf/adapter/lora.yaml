# Train a low-rank update to some linear layers or convolutions of a frozen model.
_target_: perdure.adapters.lora.LoRA
rank: 8        # of each update
alpha: 16.0    # the update is scaled by alpha/rank
dropout: 0.0   # on the update's input
rslora: false  # scale by alpha/√rank instead of alpha/rank
targets: null  # names, globs or regular expressions; unset, attention's q, k and v, or all layers of an MLP or a convolutional network
init: null     # a PEFT adapter to start from, whose targets, ranks and scales replace those above
