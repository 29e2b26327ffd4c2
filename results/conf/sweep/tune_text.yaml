# @package _global_
# Four trials for each method, on the first two tasks. With no heads, frozen has nothing to tune.
defaults: [_measured, _uncalibrated, _self_]
hydra:
  sweeper:
    params:
      {experiment: text_small, benchmark.n_tasks: 2, benchmark.max_test_rows: 4, benchmark.max_validation_rows: 112, seed: 100}
    cases:
      - {method: ewc_pp, method.every: 4, method.space: kronecker, method.strength: "0.3,3,30,300"}
      - {method: ewc_pp, method.every: 4, method.space: factors, method.strength: "3,30,300,3000"}
      - {method: olora, method.strength: "0.005,0.05,0.5,5"}
      - {method: replay, method.strength: "0.1,0.3,1,3"}
      - {method: "finetune,joint", optimizer.lr: "1e-3,2e-3,3e-3,6e-3"}
