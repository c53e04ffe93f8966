_target_: torch.optim.lr_scheduler.MultiStepLR
_partial_: true
milestones: [60000, 65000]
gamma: 0.1
