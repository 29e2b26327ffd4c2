# @package _global_
# As online, with half the rate and half the queue.
defaults: [online, _self_]

optimizer: {lr: 1.0e-3}
online: {queue: 32}
