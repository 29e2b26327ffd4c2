# @package _global_
# Digits at rank 16, with a layer inserted in each of the first three tasks.
defaults: [digits, _self_, {override /growth: depth}]

adapter: {rank: 16, alpha: 32.0}
growth: {max_events: 3, max_events_per_task: 1}
