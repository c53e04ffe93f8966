# @package _global_
# darknet's Go move predictor, sized for a CPU.
defaults:
  - override /model: go
  - override /data: go
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  _target_: torchnerv.tasks.ImageClassifier

optimizer:
  lr: 0.008
  weight_decay: 0.05

trainer:
  max_steps: 4000
  val_check_interval: 2000

callbacks:
  progress:
    unit: positions
