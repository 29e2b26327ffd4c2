# @package _global_
# As tuned by tune_classes_cifar.
defaults: [_measured, _self_]
hydra:
  sweeper:
    params: {experiment: cifar_small, seed: "0,1,2"}
    cases:
      - {method: frozen, head: "ncm,lda,ranpac"}
      - {method: first_task}
      - {method: ewc_pp, method.curvature: "features,labels"}
