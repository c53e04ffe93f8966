# Beside metrics.csv.
_target_: lightning.pytorch.loggers.TensorBoardLogger
save_dir: null # null is the run folder
name: ""
version: tensorboard
default_hp_metric: false
