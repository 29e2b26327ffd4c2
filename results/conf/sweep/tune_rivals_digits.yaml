# @package _global_
# As tune_digits, for the newer LoRA methods, GPM and A-GEM.
defaults: [_measured, _self_]
hydra:
  sweeper:
    params: {experiment: digits, growth.trial: false, benchmark.n_tasks: 3, seed: 100}
    cases:
      - {method: ewc_lora, method.strength: "6.25,25,100,400,1600"}
      - {method: n_lora, method.strength: "3e-5,1e-4,3e-4,1e-3,3e-3"}
      - {method: ella, method.strength: "0.1,1,10,100,1000"}
      - {method: inflora, method.threshold: "0.9,0.95,0.99,0.999,0.9999"}
      - {method: gpm, method.threshold: "0.8,0.9,0.95,0.97,0.99"}
      - {method: "sd_lora,agem", optimizer.lr: "3e-4,1e-3,3e-3,1e-2,3e-2"}
