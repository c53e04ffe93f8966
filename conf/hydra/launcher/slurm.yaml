# A Slurm job for each run, with a task for each rank. At its time limit it saves and is requeued.
defaults:
  - submitit_slurm

name: torchnerv
nodes: ${trainer.num_nodes}
tasks_per_node: ${trainer.devices}
gpus_per_node: ${trainer.devices} # null for CPUs
cpus_per_task: 4
timeout_min: 240
signal_delay_s: 120 # how long before the limit it is asked to save
max_num_timeout: 100
additional_parameters:
  requeue: true
