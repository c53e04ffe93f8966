# Arguments of lightning.Trainer. Add any other with +trainer.NAME=VALUE.
max_steps: -1
max_epochs: -1
max_time: null
accelerator: auto # GPU 0 where there is one, else the CPU
devices: 1
num_nodes: 1
strategy: auto
precision: 32-true
accumulate_grad_batches: 1
gradient_clip_val: null
gradient_clip_algorithm: norm
val_check_interval: 500 # batches, counted across epochs
check_val_every_n_epoch: null
num_sanity_val_steps: 0
log_every_n_steps: 10
