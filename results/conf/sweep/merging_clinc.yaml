# @package _global_
# The adapters that results/merging.py merges, and what it sets them beside.
defaults: [_measured, _uncalibrated, _self_]
hydra:
  sweeper:
    params: {experiment: clinc_small, seed: "0,1,2"}
    cases:
      - {method: "ewc_pp,finetune"}
      - {method: frozen, optimizer.lr: 1.6e-2}
      - {method: separate, method.fisher: true}
      - {method: separate, method.fisher: true, seed: 100, benchmark.max_test_rows: 15, benchmark.max_validation_rows: 300}
