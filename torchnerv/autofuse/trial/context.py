"""How any part of a trial finds the one that is running, and the ways in which it can stop."""

import inspect
import threading
from typing import Any, NoReturn

from torchnerv.compiler.frontend.trust import Origin, origin_of
from torchnerv.compiler.unsupported import Place, Unsupported


class Unsteady(Unsupported):
    """The step is not yet like the next, as when its state starts as None. A later one may be."""


class NoTimeLoop(Unsupported):
    """The loop goes over something other than time, such as a model's layers."""


class Learnt(Exception):
    """The hints of a trial have been corrected, so the same step is to be tried again."""


class Stop(BaseException):
    """Ends the step of a trial, past any `except Exception` of its own."""


class _Active(threading.local):
    trial: Any = None


ACTIVE = _Active()
"""Holds the trial whose step is running on this thread."""


def active() -> Any:
    """Return the running trial, for a number or a stand-in of it that is being used."""
    if ACTIVE.trial is None:
        raise Unsupported("uses a changing number in a backward pass of its own")
    return ACTIVE.trial


def _place() -> Place | None:
    frame = inspect.currentframe()
    while frame and origin_of(frame.f_globals.get("__name__")) is not Origin.USER:
        frame = frame.f_back
    return ("the step", frame.f_code.co_filename, frame.f_lineno) if frame else None


def stop(cause: Exception) -> NoReturn:
    """End a trial with an exception, which the step's own code cannot hide by catching it."""
    if (trial := ACTIVE.trial) is None:
        raise cause
    if isinstance(cause, Unsupported):
        cause.place = cause.place or _place()
    trial.stopped_by = trial.stopped_by or cause
    raise Stop


def refuse(reason: str, cure: str = "") -> NoReturn:
    """End a trial, since no kernel can do what its step does."""
    stop(Unsupported(reason, cure))
