# Multiply by gamma at each milestone.
defaults: [_common, _self_]
_target_: perdure.training.schedules.Step
gamma: 0.1               # what the rate is multiplied by
milestones: [0.5, 0.75]  # steps, or if under 1 a share of the task
