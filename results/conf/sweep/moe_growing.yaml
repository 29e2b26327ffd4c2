# @package _global_
# Small and fixed, grown in two ways, and the final size from the start.
hydra:
  sweeper:
    params: {experiment: moe_short, seed: "0,1,2"}
    cases:
      - {growth: depth, growth.init: "identity,clone"}
      - {growth: none, model.blocks: "1,2,3"}
