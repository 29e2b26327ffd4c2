# @package _global_
# As auto_strength, on the benchmark that takes longest.
hydra:
  sweeper:
    params: {experiment: clinc_class, train.group_by_length: true, evaluation.future_tasks: false, method: ewc_pp, seed: "0,1,2", method.strength: "20,auto,10,40"}
