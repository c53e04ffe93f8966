"""Errors for mistakes that the user can correct."""


class UserError(ValueError):
    """Its message names the cause and the cure. The command line prints it without a traceback."""


class BackendError(UserError, RuntimeError):
    """A backend that was asked for by name cannot serve a call."""


class FusionWarning(UserWarning):
    """`scan` runs the plain loop, since its step has no kernel. It says why, and what to change."""
