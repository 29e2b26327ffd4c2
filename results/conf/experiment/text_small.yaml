# @package _global_
# Four text tasks on flan-t5-small, cut to fit a CPU.
defaults: [text_tasks, _self_]

benchmark: {order: [dbpedia, agnews, sst2, qqp], max_train_rows: 256, max_test_rows: 140, max_validation_rows: 14}
model: {max_length: 96}
train: {batch_size: 8, eval_batch_size: 14}
evaluation: {future_tasks: false}
tuned: {replay_size: 64}
