# @package _global_
# The methods that Hsu et al.'s table lacks, at the settings of experiment=split_mnist.
hydra:
  sweeper:
    params: {experiment: split_mnist, seed: 0}
    cases:
      - {benchmark.scenario: class, method: "agem,er_ace,icarl"}
      - {benchmark.scenario: "task,domain", method: "agem,gpm"}
