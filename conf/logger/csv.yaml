_target_: lightning.pytorch.loggers.CSVLogger
save_dir: null # null is the run folder
name: ""
version: ""
