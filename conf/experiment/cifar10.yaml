# @package _global_
# SINGA's CIFAR-10 recipe.
defaults:
  - override /model: cifar10
  - override /data: images
  - override /optimizer: sgd
  - override /scheduler: milestones

task:
  _target_: torchnerv.tasks.ImageClassifier

data:
  dataset: cifar10
  size: 32
  normalize: mean
  batch_size: 100

optimizer:
  lr: 0.001
  weight_decay: 0.004

trainer:
  max_steps: 70000
  val_check_interval: 1000

callbacks:
  progress:
    unit: images
