patience: 2                # validations in a row without an improvement
min_delta: 0.01            # the least fall in the loss that is one
cooldown: 1                # validations after a growth that are not counted
max_events: 10             # in the whole run
max_events_per_task: null  # and in one task
max_parameters: null       # no growth that would take the whole model past this
min_steps_left: 10         # no growth later than this in a task
