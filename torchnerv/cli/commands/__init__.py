"""One module for each subcommand, whose `run` takes the config.

`outputs` and `results` hold what the commands write and print.
"""
