# @package _global_
defaults: [_measured, _uncalibrated, _self_]
hydra:
  sweeper:
    params: {experiment: clinc_classes, seed: 100, benchmark.max_validation_rows: 300, benchmark.max_test_rows: 15, train.validate_every: 1000}
    cases:
      - {method: frozen, head: lda, head.shrinkage: "0.2,0.5,0.8"}
      - {method: frozen, head: ranpac, head.width: "2048,4096"}
      - {method: ewc_pp, method.strength: "0.1,0.02,0.5", head: lda, head.shrinkage: 0.5}
      - {method: ewc_pp, method.curvature: labels, method.strength: "10,100", head: lda, head.shrinkage: 0.5}
