# @package _global_
# experiment=classes beside frozen heads, and beside an lda of fixed shrinkage that keeps all training.
hydra:
  sweeper:
    params: {seed: "0,1,2"}
    cases:
      - {method: ewc_pp}
      - {method: frozen, head: "ranpac,lda,kda"}
      - {method: ewc_pp, head: lda, head.shrinkage: 0.5}
