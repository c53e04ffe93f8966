"""The `torchnerv` command, and the only package that imports Hydra.

`main` picks a subcommand, and Hydra calls it through a `Job`. Imports go one way: `commands` uses
`recipes`, which uses `runs`, which uses `launch`. All of them use `overrides` and `messages`.
"""
