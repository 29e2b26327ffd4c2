# @package _global_
# Five trials for each method, on the first three tasks.
defaults: [_measured, _uncalibrated, _self_]
hydra:
  sweeper:
    params: {experiment: digits, growth.trial: false, benchmark.n_tasks: 3, seed: 100}
    cases:
      - {method: "ewc_pp,online_ewc,ewc", method.space: kronecker, method.strength: "1.25,5,20,80,320"}
      - {method: "ewc_pp,online_ewc,ewc", method.space: "product,factors", method.strength: "6.25,25,100,400,1600"}
      - {method: si, method.strength: "0.1,0.4,1.6,6.4,25.6"}
      - {method: "lwf,der_pp,replay", method.strength: "0.02,0.08,0.3,1,4"}
      - {method: olora, method.strength: "0.002,0.02,0.1,0.5,2.5"}
      - {method: "finetune,frozen,separate,joint", optimizer.lr: "3e-4,1e-3,3e-3,1e-2,3e-2"}
