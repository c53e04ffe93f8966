"""How a command runs: its ranks and trainer, Slurm, signals and sweeps."""
