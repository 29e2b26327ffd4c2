patience: 2                # validations in a row without an improvement
min_delta: 0.01            # the least fall in the loss that counts as an improvement
cooldown: 1                # validations after a growth that are not counted
max_events: 10             # growths in the whole run
max_events_per_task: null  # growths in one task
max_parameters: null       # no growth that would take the whole model past this
min_steps_left: 10         # no growth later than this in a task
every: null                # grow each time a task has had this many more steps, in place of on a plateau
trial: false               # undo a growth that does not pay on validation data
trial_steps: null          # in each of a trial's two fits; unset, patience validations' worth, and at least 100
min_gain: null             # what a trial must gain; unset, 0.01, or min_delta if that is less
place: null                # evidence, or fixed: last for depth, else every layer; unset, evidence with a trial
start: null                # new directions start along the gradient, or at random; unset, gradient with a trial
freeze: null               # freeze what grew after its task; unset, only for depth with a trial
