# @package _global_
# NERV's frame classifier: a stack of linear layers on each frame with its neighbours.
defaults:
  - override /model: speech_dnn
  - override /data: speech
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  _target_: torchnerv.tasks.FrameClassifier

optimizer:
  lr: 0.002
  weight_decay: 0.05

trainer:
  max_epochs: 3
  val_check_interval: 1.0
  check_val_every_n_epoch: 1

callbacks:
  progress:
    unit: frames
