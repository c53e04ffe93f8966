# @package _global_
# A small net with binary weights and activations in all layers but the first and the last.
defaults:
  - override /model: binary_net
  - override /data: images
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  _target_: torchnerv.tasks.ImageClassifier

data:
  dataset: fashion_mnist
  batch_size: 64

optimizer:
  lr: 0.006
  weight_decay: 0.05

scheduler:
  warmup: 0.1

trainer:
  max_epochs: 4
  val_check_interval: 1.0
  check_val_every_n_epoch: 1

callbacks:
  progress:
    unit: images
