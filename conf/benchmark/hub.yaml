# A data set on the Hugging Face hub, by its id in benchmark.path; or one for each task.
defaults: [_tabular, _self_]
_target_: perdure.benchmarks.hub.Hub
config: null            # the data set's configuration
train_split: train      # its training rows
test_split: test        # its test rows
validation_split: null  # unset, carved from the training rows
sources: null           # by task name, the keys that differ for it: {reviews: {path: stanfordnlp/imdb}, …}
