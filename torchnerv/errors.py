"""Errors for mistakes that the user can correct."""


class UserError(ValueError):
    """Reports a mistake that the user can correct, with its cause and its cure.

    The command line prints the message without a traceback.
    """


class BackendError(UserError, RuntimeError):
    """A backend that was asked for by name cannot serve a call."""


class FusionWarning(UserWarning):
    """`scan` runs the plain loop, since its step has no kernel. It says why, and what to change."""
