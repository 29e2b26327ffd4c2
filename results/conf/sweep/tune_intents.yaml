# @package _global_
# Four trials for each method, on all three tasks. ELLA has six, as its first four had no effect.
defaults: [_measured, _uncalibrated, _self_]
hydra:
  sweeper:
    params: {experiment: intents, benchmark.max_test_rows: 15, seed: 100}
    cases:
      - {method: ewc_pp, method.space: "kronecker,product,factors", method.strength: "2.5,6,15,40"}
      - {method: ewc_lora, method.strength: "2.5,6,15,40"}
      - {method: olora, method.strength: "0.002,0.02,0.2,2"}
      - {method: n_lora, method.strength: "3e-6,3e-5,3e-4,3e-3"}
      - {method: ella, method.strength: "3,30,300,3000,3e4,3e5"}
      - {method: inflora, method.threshold: "0.95,0.99,0.999,0.9999"}
      - {method: gpm, method.threshold: "0.9,0.95,0.97,0.99"}
      - {method: replay, method.strength: "0.1,0.3,1,3"}
      - {method: "finetune,sd_lora", optimizer.lr: "4e-4,8e-4,1.5e-3,3e-3"}
