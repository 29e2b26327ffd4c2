# @package _global_
# As tune_clinc, for the newer LoRA methods.
defaults: [_measured, _self_]
hydra:
  sweeper:
    params:
      {experiment: clinc_class, benchmark.n_tasks: 3, benchmark.max_test_rows: 15, benchmark.max_validation_rows: 300, seed: 100}
    cases:
      - {method: ewc_lora, method.strength: "100,1000,10000,100000"}
      - {method: n_lora, method.strength: "1e-6,1e-5,1e-4,1e-3"}
      - {method: ella, method.strength: "1,10,100,1000"}
      - {method: inflora, method.threshold: "0.9,0.95,0.99,0.999"}
      - {method: sd_lora, optimizer.lr: "1e-3,2e-3,4e-3,8e-3"}
