_target_: torchnerv.tasks.WarmupCosine
_partial_: true
warmup: 0.03
