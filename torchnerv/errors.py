"""The error for a mistake that the user can correct."""


class UserError(ValueError):
    """Its message names the cause and the cure. The command line prints it without a traceback."""
