# @package _global_
defaults: [_measured, _uncalibrated, _self_]
hydra:
  sweeper:
    params:
      experiment: cifar_small
      head: lda
      head.shrinkage: 0.5
      seed: 100
      trainer.precision: bf16-true
      benchmark.n_tasks: 2
      benchmark.max_train_rows: 600
      benchmark.max_validation_rows: 200
      benchmark.max_test_rows: 20
    cases:
      - {method: frozen}
      - {method: ewc_pp, method.strength: "0.1,0.01"}
      - {method: ewc_pp, method.strength: 0.1, optimizer.lr: 5.0e-4}
      - {method: ewc_pp, method.curvature: labels, method.strength: "10,100"}
