# @package _global_
# The MNIST table of Buzzega et al. 2020 with a buffer of 200, and the Permuted MNIST figure of GPM. Three seeds each.
# Their replay takes one mean over new and stored rows and ours adds two, so ours has half of their learning rate.
defaults:
  - override /tracker: wandb

hydra:
  sweeper:
    params: {seed: "0,1,2"}
    cases:
      - {experiment: "permuted_mnist_der,rotated_mnist", method: "finetune,joint", optimizer.lr: 0.2}
      - {experiment: "permuted_mnist_der,rotated_mnist,split_mnist_der", method: online_ewc, method.labels: observed, method.max_rows: 6000}
      - {experiment: "permuted_mnist_der,rotated_mnist", method: "si,replay,agem,der_pp"}
      - {experiment: split_mnist_der, method: "finetune,joint"}
      - {experiment: split_mnist_der, method: "si,icarl", optimizer.lr: 0.1}
      - {experiment: split_mnist_der, method: replay, optimizer.lr: 0.005}
      - {experiment: split_mnist_der, method: agem, optimizer.lr: 0.1, replay.batch_size: 128}
      - {experiment: split_mnist_der, method: der_pp, replay.batch_size: 128}
      - {experiment: permuted_mnist_gpm, method: gpm}
