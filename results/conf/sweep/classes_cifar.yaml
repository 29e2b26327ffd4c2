# @package _global_
# As tuned by tune_classes_cifar.
defaults: [_measured, _uncalibrated, _self_]
tuned: {ewc_pp: {kronecker: 10.0}}
hydra:
  sweeper:
    params: {experiment: cifar_small, seed: "0,1,2"}
    cases:
      - {method: frozen, head: "ncm,ranpac"}
      - {method: "frozen,first_task", head: lda, head.shrinkage: 0.5}
      - {method: ewc_pp, method.curvature: "features,labels", head: lda, head.shrinkage: 0.5}
