# CLINC150's ten domains of fifteen intents each, from data_dir or the hub.
defaults: [_common, _self_]
_target_: perdure.benchmarks.clinc.Clinc
