# @package _global_
# moe_growth in a ninth of the steps, with shorter cycles and a coarser plateau.
defaults: [moe_growth, _self_]

schedule: {cycle: 250}
train: {steps_per_task: 1500, validate_every: 250}
growth: {min_delta: 0.25, cooldown: 0, max_events: 2, min_steps_left: 250}
