patience: 2                # validations in a row without an improvement that make a plateau
min_delta: 0.01            # the least fall in the validation loss that counts as an improvement
cooldown: 1                # validations after a growth that do not count towards a plateau
max_events: 10             # the most growths in the whole run
max_events_per_task: null  # the most growths in one task
max_parameters: null       # do not grow if the whole model would then have more parameters than this
min_steps_left: 10         # do not grow if the task has fewer steps left than this
every: null                # grow on a timetable, after every so many steps of a task, in place of on a plateau
trial: null                # try each growth first, and undo it if it does not pay on validation data; unset, on at a plateau over several tasks, but for rank only under si or method.space=factors
trial_steps: null          # steps that a trial trains, with and without the growth; unset, the steps of patience validations, and at least 100
min_gain: null             # the fall in the loss that a trial must show; unset, 0.01, or min_delta if that is less
place: null                # where to grow: evidence surveys the layers, and fixed takes them all, or the end for depth; unset, evidence where there is a trial, or would be without a timetable
start: null                # how new directions start: along the gradient, or random; unset, gradient where there is a trial, or would be without a timetable
freeze: null               # freeze the new weights when their task ends; unset, only for depth, where there is a trial or would be without a timetable
