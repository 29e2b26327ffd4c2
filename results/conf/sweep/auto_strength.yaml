# @package _global_
# method.strength=auto, and the fixed strengths round the best one.
defaults: [_measured, _self_]
hydra:
  sweeper:
    params: {method: ewc_pp, seed: "0,1,2"}
    cases:
      - {experiment: digits, method.strength: "auto,10,20,40"}
      - {experiment: clinc_class, method.strength: "auto,100,250"}
      - {experiment: intents, benchmark.max_test_rows: 300, benchmark.max_validation_rows: 150, method.strength: "auto,6,15"}
      - {experiment: "mnist_lora,rotated_lora", method.strength: "auto,3,10,30,100"}
