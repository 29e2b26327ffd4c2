# @package _global_
# Four trials for each method, on the first three tasks.
defaults: [_measured, _uncalibrated, _self_]
hydra:
  sweeper:
    params:
      {experiment: clinc_class, benchmark.n_tasks: 3, benchmark.max_test_rows: 15, benchmark.max_validation_rows: 300, seed: 100}
    cases:
      - {method: ewc_pp, method.space: kronecker, method.strength: "10,100,1000,10000"}
      - {method: ewc_pp, method.space: factors, method.strength: "100,1000,10000,100000"}
      - {method: olora, method.strength: "0.005,0.05,0.5,5"}
      - {method: replay, benchmark.train_logits: seen, method.strength: "0.1,0.3,1,3"}
      - {method: "finetune,joint", optimizer.lr: "1e-3,2e-3,4e-3,8e-3"}
      - {method: frozen, optimizer.lr: "4e-3,1.6e-2,6.4e-2,0.256"}
