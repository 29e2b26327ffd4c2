# @package _global_
# No overlay: the defaults of each group, which suit a small text encoder.
