# A folder of .txt files to model, in random windows: as one corpus, or a task for each file.
defaults: [_common, _self_]
_target_: perdure.benchmarks.corpus.Corpus
path: null           # unset, corpora/ under data_dir
per_file: false      # a task for each file, not one corpus
held_out: 32         # places in each file, evenly spread, that give a validation and a test passage
passage_length: 400  # characters in a passage of a .txt file
