# @package _global_
# Finds spoken words in a continuous stream. It trains on streams that it joins from single words.
defaults:
  - override /model: spotter
  - override /data: spotter
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  _target_: torchnerv.tasks.SpotterTask

optimizer:
  lr: 0.005
  weight_decay: 0.1

trainer:
  max_steps: 4000
  gradient_clip_val: 1.0
  val_check_interval: 1000

callbacks:
  progress:
    unit: steps
