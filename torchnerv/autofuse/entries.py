"""The wrappers through which a program's own calls enter converted code."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from types import FunctionType, TracebackType
from typing import Any, NamedTuple

from torchnerv._compat.calls import capturing_graph
from torchnerv.errors import FusionWarning


class Entry(NamedTuple):
    """What a wrapper calls: the attribute `name` of `holder`, converted by `fusion`.

    The attribute is read at each call, so a method that is later replaced on its class is too.
    """

    holder: Any
    name: str
    fusion: Any

    @property
    def original(self) -> Any:
        return getattr(self.holder, self.name)


class FirstCall:
    """A context around the first outermost call of a model, which warns if nothing has fused.

    Args:
        subject: What the warning calls the model.
        has_fused: Takes the call's arguments once it has ended.
    """

    def __init__(self, subject: str, has_fused: Callable[[tuple[Any, ...]], bool]) -> None:
        self.is_due, self._subject, self._has_fused = True, subject, has_fused
        self._args: tuple[Any, ...] = ()

    def __call__(self, args: tuple[Any, ...]) -> "FirstCall":
        self._args = args
        return self

    def __enter__(self) -> None:
        self.is_due = False

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        args, self._args, self.is_due = self._args, (), kind is not None
        if kind is None and not self._has_fused(args):
            warnings.warn(
                f"nothing in {self._subject} was fused in its first call, so it ran as it is "
                "written. torchnerv.fusion_report says which loops ran, and why they are plain",
                FusionWarning,
                skip_own_frames(),
            )


def skip_own_frames() -> int:
    """Return the `stacklevel` at which the caller's warning names the user's line."""
    level, frame = 0, inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(("torch.", "torchnerv.")):
        level, frame = level + 1, frame.f_back
    return level


def wrapper_of(entry: Entry, first_call: FirstCall | None = None) -> FunctionType:
    """Return a function that looks like the entry's original, and runs its converted form."""
    holder, name, callee = entry.holder, entry.name, entry.fusion.callee

    def fused(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if capturing_graph():
            return getattr(holder, name)(*args, **kwargs)
        if first_call is not None and first_call.is_due:
            with first_call(args):
                return callee(getattr(holder, name))(*args, **kwargs)
        return callee(getattr(holder, name))(*args, **kwargs)

    wrapper: Any = update_wrapper(fused, original := entry.original)
    # Dynamo counts its compilations for each code object, so no two wrappers may share one.
    wrapper.__code__ = fused.__code__.replace()
    wrapper.__fused__ = entry
    with suppress(ValueError):  # for `inspect.getfullargspec`, which ignores `__wrapped__`
        wrapper.__signature__ = inspect.signature(original)
    wrapper.__prepare_scriptable__ = lambda: entry.original
    return wrapper


def entry_of(function: Any) -> Entry | None:
    """Return the entry of one of these wrappers, and None for anything else."""
    is_wrapper = type(function) is FunctionType and function.__globals__ is globals()
    return vars(function).get("__fused__") if is_wrapper else None
