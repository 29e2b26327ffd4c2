# Shakespeare, the King James Bible, Darwin and the Federalist Papers, from data_dir.
defaults: [_common, _self_]
_target_: perdure.benchmarks.public.Corpora
passage_length: 800  # characters in a passage of a .txt file
