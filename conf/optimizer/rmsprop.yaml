_target_: torch.optim.RMSprop
_partial_: true
lr: 0.002
alpha: 0.95
