"""The wrappers through which a program's own calls enter converted code."""

import inspect
import warnings
from collections.abc import Callable
from functools import lru_cache, partial, update_wrapper
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torchnerv._compat.calls import capturing_graph
from torchnerv.compiler.frontend.trust import is_trusted
from torchnerv.errors import FusionWarning
from torchnerv.utils.operators import recording

__tracebackhide__ = True  # from pytest

WRAPPERS_GLOBALS = globals()
"""These tell a wrapper from a decorator around it, which has copied its attributes."""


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
    """Runs the first outermost call of a model, and warns if nothing has fused in it.

    Args:
        subject: What the warning calls the model.
        has_fused: Takes the call's positional arguments once it has ended.
    """

    def __init__(self, subject: str, has_fused: Callable[[tuple[Any, ...]], bool]) -> None:
        self.is_due, self._subject, self._has_fused = True, subject, has_fused

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.is_due = False
        try:
            result = function(*args, **kwargs)
        except BaseException:
            self.is_due = True
            raise
        if not self._has_fused(args):
            warnings.warn(
                f"nothing in {self._subject} was fused in its first call, so it ran as it is "
                "written. torchnerv.fusion_report says which loops ran, and why they are plain",
                FusionWarning,
                stacklevel=_level_of_user(),
            )
        return result


def _level_of_user() -> int:
    """Return the `stacklevel` at which the caller's warning names the user's line."""
    level, frame = 0, inspect.currentframe()
    while frame and is_trusted(frame.f_globals.get("__name__")):
        level, frame = level + 1, frame.f_back
    return level


def wrapper_of(entry: Entry, first_call: FirstCall | None, captured: Any = None) -> FunctionType:
    """Return a function that looks like the entry's original, and runs its converted form.

    Args:
        captured: What a compiler or a tracer is to get in the original's place, if anything.
    """
    holder, name, callee, original = entry.holder, entry.name, entry.fusion.callee, entry.original

    def choose() -> Any:
        function = getattr(holder, name)
        if capturing_graph():
            return captured if captured is not None and function is original else function
        if first_call is not None and first_call.is_due and not recording():
            return partial(first_call.run, callee(function))
        return callee(function)

    like: Any = original if type(original) is FunctionType else lambda *args, **kwargs: None
    wrapper: Any = update_wrapper(_forwarder(*_parameters(like.__code__))(choose), original)
    wrapper.__defaults__, wrapper.__kwdefaults__ = like.__defaults__, like.__kwdefaults__
    # Dynamo counts its compilations for each code object, so no two wrappers may share one.
    names = {"co_name": like.__code__.co_name, "co_qualname": like.__code__.co_qualname}
    wrapper.__code__ = wrapper.__code__.replace(**names)
    vars(wrapper).update(__fused__=entry, __prepare_scriptable__=lambda: entry.original)
    return wrapper


def _parameters(code: CodeType) -> tuple[str, str]:
    """Return a function's parameters as text, and the arguments that pass them on."""
    names, star, stars = inspect.getargs(code)
    arguments, keywords = names[: code.co_argcount], names[code.co_argcount :]
    parameters = [*arguments]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    if star or keywords:
        parameters += f"*{star or ''}", *keywords
    if star:
        arguments.append(f"*{star}")
    arguments += (f"{name}={name}" for name in keywords)
    last = [f"**{stars}"] if stars else []
    return ", ".join(parameters + last), ", ".join(arguments + last)


@lru_cache(maxsize=1024)
def _forwarder(parameters: str, arguments: str) -> Callable[[Callable[[], Any]], Any]:
    """Return what makes a function of these parameters, which calls what it is told to choose.

    `*args` would not do, since `torch.fx` and many programs read the parameters from `__code__`.
    """
    text = f"lambda __choose__: lambda {parameters}: __choose__()({arguments})"
    return eval(compile(text, "<torchnerv.fuse>", "eval"), WRAPPERS_GLOBALS)


def entry_of(function: Any) -> Entry | None:
    """Return the entry of one of these wrappers, and None for anything else."""
    is_wrapper = type(function) is FunctionType and function.__globals__ is WRAPPERS_GLOBALS
    return vars(function).get("__fused__") if is_wrapper else None
