# A data set on the Hugging Face hub, by its id in benchmark.path; or one for each task.
defaults: [_tabular, _self_]
_target_: perdure.tasks.hub.Hub
config: null
train_split: train
test_split: test
validation_split: null
sources: null  # by task name, the keys that differ for it: {reviews: {path: stanfordnlp/imdb}, …}
