# Train a low-rank update to some linear layers or convolutions of a frozen model.
_target_: perdure.adapters.lora.LoRA
rank: 8        # the rank of each layer's update
alpha: 16.0    # the update is scaled by alpha/rank
dropout: 0.0   # the dropout rate on the update's input
rslora: false  # scale by alpha/√rank instead of alpha/rank
targets: null  # the layers to adapt, as names, globs or regular expressions; unset, an encoder's q, k and v, or all layers of a model that writes text, an MLP or a convolutional network
init: null     # a PEFT adapter to start from, whose own targets, ranks and scales are then used
