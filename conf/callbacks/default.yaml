checkpoints:
  _target_: torchnerv.tasks.Checkpoints
  monitor: val/loss
  mode: min
progress:
  _target_: torchnerv.tasks.Progress
  unit: characters
