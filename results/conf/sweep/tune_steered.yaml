# @package _global_
# One budget for all three benchmarks is sought, on the validation rows that the trials' tolerance was chosen on.
defaults: [_measured, _self_]
hydra:
  sweeper:
    params: {method: steered, method.budget: "0.001,0.01,0.1", seed: 100}
    cases:
      - {experiment: digits}
      - {experiment: clinc_class, benchmark.max_test_rows: 15, benchmark.max_validation_rows: 150}
      - {experiment: intents, benchmark.max_test_rows: 15}
