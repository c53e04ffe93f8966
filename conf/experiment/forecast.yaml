# @package _global_
# The next rows of a table, from its latest. The run keeps the weights that validate best.
defaults:
  - override /model: forecast
  - override /data: forecast
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  _target_: torchnerv.tasks.ForecastTask
loss:
  _target_: torch.nn.SmoothL1Loss
  beta: 0.1 # in standard deviations; greater errors count by their size, not its square

optimizer:
  lr: 0.003
  weight_decay: 0.05

trainer:
  max_steps: 1000
  gradient_clip_val: 1.0
  val_check_interval: 100

callbacks:
  progress:
    unit: values
