"""The `torchnerv` command: one file per subcommand, and the only place that imports Hydra."""
