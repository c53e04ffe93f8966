# @package _global_
# SINGA's AlexNet recipe, with one tower.
defaults:
  - override /model: alexnet
  - override /data: images
  - override /optimizer: sgd
  - override /scheduler: step

task:
  _target_: torchnerv.tasks.ImageClassifier

data:
  size: 256
  normalize: mean
  batch_size: 256

scheduler:
  step_size: 100000
  gamma: 0.1

trainer:
  max_steps: 450000
  val_check_interval: 1000

callbacks:
  progress:
    unit: images
