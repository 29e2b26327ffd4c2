# @package _global_
defaults: [_measured, _self_]
hydra:
  sweeper:
    params:
      experiment: cifar_small
      seed: 100
      trainer.precision: bf16-true
      benchmark.n_tasks: 2
      benchmark.max_train_rows: 600
      benchmark.max_validation_rows: 200
      benchmark.max_test_rows: 20
      method: finetune
      head: linear
      benchmark.train_logits: current
    cases:
      - {adapter: "coda_prompt,l2p", optimizer.lr: "0.005,0.02"}
      - {adapter: l2p, optimizer.lr: "0.02,0.06", train.batch_size: 16}
