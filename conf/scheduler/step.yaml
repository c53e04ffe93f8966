_target_: torch.optim.lr_scheduler.StepLR
_partial_: true
step_size: 2000
gamma: 0.97
