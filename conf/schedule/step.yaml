# Multiply by gamma at each milestone.
defaults: [_common, _self_]
_target_: perdure.training.schedules.Step
gamma: 0.1               # the factor by which the learning rate falls
milestones: [0.5, 0.75]  # when the rate falls: steps, or if under 1 shares of the task
