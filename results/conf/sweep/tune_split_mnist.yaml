# @package _global_
# The strengths of experiment=split_mnist.
hydra:
  sweeper:
    params: {experiment: split_mnist, seed: 100}
    cases:
      - {benchmark.scenario: "task,class", method: "ewc,online_ewc", method.strength: "1e3,1e5,1e7"}
      - {benchmark.scenario: domain, method: "ewc,online_ewc", method.strength: "1e3,1e4,1e5,1e6,1e7"}
      - {benchmark.scenario: "task,class", method: si, method.strength: "10,100,1000"}
      - {benchmark.scenario: domain, method: si, method.strength: "10,100,1e3,1e4,1e5"}
      - {benchmark.scenario: "task,domain", method: lwf, method.strength: "0.3,1,3"}
      - {benchmark.scenario: class, method: lwf, method.softmax: "old,seen", method.strength: "0.3,1,3"}
