patience: 2                # validations in a row without an improvement
min_delta: 0.01            # the least fall in the loss that counts as an improvement
cooldown: 1                # validations after a growth that are not counted
max_events: 10             # growths in the whole run
max_events_per_task: null  # growths in one task
max_parameters: null       # no growth that would take the whole model past this
min_steps_left: 10         # no growth later than this in a task
