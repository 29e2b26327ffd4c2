# @package _global_
# Three short SuperNI tasks, cut to fit a CPU.
defaults: [superni, _self_]

benchmark:
  order: [task1510_evalution_relation_extraction, task591_sciq_answer_generation, task875_emotion_classification]
  max_train_rows: 192
  max_test_rows: 100
  max_validation_rows: 4
evaluation: {max_new_tokens: 10}
probes: {max_rows: 100}
train: {eval_batch_size: 50}
