# @package _global_
# The growing language model and the fixed ones, at twice the parameters and on a corpus that chose no setting.
benchmark: {path: "${data_dir}/text_tasks/imdb"}
model: {size: 48, heads: 3, expert_size: 48}
hydra:
  sweeper:
    params: {experiment: moe_growth, seed: "0,1,2"}
    cases:
      - {growth: depth, train.steps_per_task: 4900}
      - {growth: none, model.blocks: 6, train.steps_per_task: 4900}
      - {growth: none, model.blocks: 5, train.steps_per_task: 4730}  # the growing model's compute
