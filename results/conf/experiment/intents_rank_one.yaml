# @package _global_
# Pythia-14M writes intents for three epochs a task, with a LoRA that starts at rank 1.
defaults: [intents, _self_, {override /growth: rank}]

benchmark: {max_validation_rows: 150, max_test_rows: 300}
adapter: {rank: 1, alpha: 2.0}
train: {epochs: 3, validate_every: 20}
growth: {patience: 1, min_delta: 0.5, cooldown: 1, amount: 8, max_events_per_task: 1}
