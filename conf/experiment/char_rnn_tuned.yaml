# @package _global_
# The lowest loss found on a text of a million characters, within ten minutes on two cores.
defaults:
  - override /optimizer: adamw
  - override /scheduler: cosine

model:
  hidden_size: 256
  num_layers: 2
  embedding_size: 64
  dropout: 0.15

data:
  batch_size: 32
  chunk_size: 64
  val_fraction: 0.1
  shuffle: true

trainer:
  max_steps: 6000
  gradient_clip_val: 1.0
  val_check_interval: 1000
