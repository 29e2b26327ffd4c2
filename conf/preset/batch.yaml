# @package _global_
# As online, with eight examples in a step and no queue.
defaults: [online, _self_]

train: {batch_size: 8}
online: {queue: 0}
