# Shared by all commands: Hydra leaves no files of its own and keeps quiet.
defaults:
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${oc.select:output_dir,runs/sweep}
    subdir: ${hydra.job.num}
