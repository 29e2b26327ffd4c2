# @package _global_
# The head that the class scenario chooses, beside trained ones. Give it a benchmark.path.
benchmark: {scenario: class, max_validation_rows: 20}
evaluation: {future_tasks: false}
hydra:
  sweeper:
    params: {benchmark: files, seed: "0,1,2"}
    cases:
      - {method: frozen, head: lda}
      - {method: ewc_pp, head: "auto,linear"}
      - {method: ewc_pp, head: linear, benchmark.train_logits: seen}
      - {method: replay, replay.size: 100, head: "auto,linear"}
