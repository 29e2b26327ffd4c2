# @package _global_
# EWC++ at its defaults on the Permuted MNIST of Buzzega et al. 2020, where all weights train.
hydra:
  sweeper:
    params: {experiment: permuted_mnist_der, method: ewc_pp, seed: "0,1,2"}
