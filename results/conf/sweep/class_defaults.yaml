# @package _global_
# The head that the class scenario chooses, against the trained ones, on data that had no part in that choice.
benchmark: {scenario: class, max_validation_rows: 20}
evaluation: {future_tasks: false}
train: {validate_every: 1000}
hydra:
  sweeper:
    params: {experiment: none, seed: "0,1,2"}
    cases:
      - {method: frozen, head: lda}
      - {method: ewc_pp, head: "auto,linear"}
      - {method: replay, replay.size: 50, head: "auto,linear"}
      - {method: ewc_pp, head: linear, benchmark.train_logits: seen}
