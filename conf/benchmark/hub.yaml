# A data set on the Hugging Face hub, by its id in benchmark.path; or one for each task.
defaults: [_tabular, _self_]
_target_: perdure.benchmarks.hub.Hub
config: null            # the name of the data set's configuration on the hub
train_split: train      # the split that has the training rows
test_split: test        # the split that has the test rows
validation_split: null  # the split that has the validation rows; unset, they are taken from the training rows
sources: null           # a data set for each task, as the keys that differ for it: {reviews: {path: stanfordnlp/imdb}, …}
