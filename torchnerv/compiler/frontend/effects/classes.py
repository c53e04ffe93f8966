"""What the watch needs to know of a class. Nothing here keeps a class alive."""

from types import (
    BuiltinFunctionType,
    MethodDescriptorType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any

from torchnerv.compiler.frontend.effects.snapshot import ABSENT
from torchnerv.compiler.frontend.trust import is_pure, is_trusted
from torchnerv.utils.recent import cache_while_alive

NATIVE = BuiltinFunctionType, MethodWrapperType, MethodDescriptorType, WrapperDescriptorType
"""The types of compiled functions and methods."""

_CONCURRENT = {"threading", "queue", "concurrent", "multiprocessing", "asyncio"}
"""Other threads change the objects of these packages, so putting one back would undo their work."""


class Unwatched:
    """The base of the package's own records, which a step may come near but never depends on."""


def _is_native(kind: type) -> bool:
    """Whether a class is compiled. One that is written in Python has no such method of its own."""
    methods = (own for own in vars(kind).values() if type(own) in NATIVE)
    owners = (getattr(x, "__objclass__", None) or getattr(x, "__self__", None) for x in methods)
    return any(owner is kind for owner in owners)


@cache_while_alive
def _positions(kind: type) -> tuple[list[int], list[int]]:
    """Return where a class has its compiled bases and its own ones, among all its bases."""
    bases = [*enumerate(kind.__mro__)]
    native = [k for k, base in bases if _is_native(base)]
    return native, [k for k, base in bases if k not in native and not is_trusted(base.__module__)]


def native_classes(kind: type) -> list[type]:
    """Return those among a class and its bases that are compiled."""
    return [kind.__mro__[position] for position in _positions(kind)[0]]


def own_classes(kind: type) -> list[type]:
    """Return those among a class and its bases that are written in Python and are not trusted."""
    own = _positions(kind)[1]
    return [*map(kind.__mro__.__getitem__, own)] if own else []


@cache_while_alive
def is_transparent(kind: type) -> bool:
    """Whether all state of a class's instances can be compared."""
    if any(str(base.__module__).partition(".")[0] in _CONCURRENT for base in kind.__mro__):
        return False
    return all(is_pure(base.__module__, "") for base in native_classes(kind))


def in_class(kind: type, name: str) -> tuple[Any, Any]:
    """Return the base of a class that has an attribute, and that attribute or `ABSENT`."""
    for base in kind.__mro__:
        if name in (own := base.__dict__):
            return base, own[name]
    return None, ABSENT
