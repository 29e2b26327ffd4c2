# A folder of .txt files to model, in random windows: as one corpus, or a task for each file.
defaults: [_common, _self_]
_target_: perdure.benchmarks.corpus.Corpus
path: null           # the folder of .txt files; unset, corpora/ under data_dir
per_file: false      # make a task of each file, in place of one task of them all
held_out: 32         # passages of each file, evenly spread, that are held out for validation, and as many for testing
passage_length: 400  # characters in a passage of a .txt file
