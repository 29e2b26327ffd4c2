# Add ranks to every LoRA layer when the validation loss stops improving.
_target_: perdure.growth.rank.RankGrowth
amount: 4                  # ranks added each time
patience: 2                # validations in a row without an improvement
min_delta: 0.01            # the least fall in the loss that is one
cooldown: 1                # validations after a growth that are not counted
max_events: 10             # in the whole run
max_events_per_task: null
min_steps_left: 10         # no growth later than this in a task
