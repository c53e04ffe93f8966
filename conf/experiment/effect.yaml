# @package _global_
# An amplifier or a pedal, learnt from recordings of its input and its output.
defaults:
  - override /model: effect
  - override /data: effect
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  _target_: torchnerv.tasks.EffectTask
  pre_emphasis: 0.85

loss:
  _target_: torch.nn.MSELoss

optimizer:
  lr: 0.02
  weight_decay: 0.0

trainer:
  max_steps: 8000
  gradient_clip_val: 1.0
  val_check_interval: 1000

callbacks:
  progress:
    unit: samples
