# @package _global_
# As auto_strength, on two benchmarks that had no part in any choice of the calibration or the search.
hydra:
  sweeper:
    params: {method: ewc_pp, seed: "0,1,2", experiment: "short_intents,cifar_pixels", method.strength: "20,auto,5,80"}
