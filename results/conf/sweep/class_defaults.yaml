# @package _global_
# An lda that keeps all training, beside trained heads. Give it a benchmark.path.
defaults: [_uncalibrated, _self_]
benchmark: {scenario: class, max_validation_rows: 20}
train: {epochs: 3}
evaluation: {future_tasks: false}
hydra:
  sweeper:
    params: {benchmark: files, seed: "0,1,2"}
    cases:
      - {method: frozen, head: lda, head.shrinkage: 0.5}
      - {method: ewc_pp, head: lda, head.shrinkage: 0.5}
      - {method: ewc_pp, head: linear}
      - {method: ewc_pp, head: linear, benchmark.train_logits: seen}
      - {method: replay, replay.size: 100, head: lda, head.shrinkage: 0.5}
      - {method: replay, replay.size: 100, head: linear}
