# @package _global_
# As tuned by tune_cifar_prompts.
defaults: [_measured, _self_]
hydra:
  sweeper:
    params: {experiment: cifar_small, method: finetune, head: linear, benchmark.train_logits: current}
    cases:
      - {adapter: coda_prompt, optimizer.lr: 0.02, seed: "0,1,2"}
      - {adapter: l2p, optimizer.lr: 0.06, train.batch_size: 16, seed: "0,1"}
