checkpoints:
  _target_: torchnerv.tasks.Checkpoints
  monitor: val/loss
  mode: min
  every_steps: 500
  every_minutes: 10
progress:
  _target_: torchnerv.tasks.Progress
  unit: characters
