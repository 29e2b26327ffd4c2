# @package _global_
# As tuned by tune_classes_clinc.
defaults: [_measured, _uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 10.0}}
hydra:
  sweeper:
    params: {experiment: clinc_classes, seed: "0,1,2"}
    cases:
      - {method: ewc_pp, head.drift: "true,false", head: lda, head.shrinkage: 0.5}
      - {method: frozen, head: ncm}
      - {method: frozen, head: lda, head.shrinkage: 0.8}
      - {method: frozen, head: ranpac, head.width: 4096}
      - {method: "first_task,joint", head: lda, head.shrinkage: 0.5}
      - {method: ewc_pp, method.curvature: labels, head: lda, head.shrinkage: 0.5}
