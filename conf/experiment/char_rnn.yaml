# @package _global_
# Apache SINGA's character model: one GRU on one-hot input, with input biases only.
model:
  hidden_size: 512
  bias: input
  init_range: 0.08

trainer:
  max_steps: 1000
  gradient_clip_val: 5.0
  gradient_clip_algorithm: value
