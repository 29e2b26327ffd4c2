# @package _global_
# The batches that these figures were measured with, where those are not the defaults.
train: {equal_steps: false, group_by_length: true}
