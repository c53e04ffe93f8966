# @package _global_
# A small net whose second and third convolutions are binary.
defaults:
  - override /model: binary_cnn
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
  warmup: 0.2

trainer:
  max_epochs: 2
  val_check_interval: 1.0
  check_val_every_n_epoch: 1

callbacks:
  progress:
    unit: images
