"""Makes subclasses that pass for their base, so that one instance can get other methods."""

import copyreg
import inspect
import operator
from abc import ABCMeta
from functools import cache
from typing import Any

from torch.compiler import is_dynamo_compiling

_ORIGINAL = "__unfused__"


class Corrections:
    """Counts how often converted code has got an original class in the place of a generated one."""

    count = 0


def original_class(kind: type) -> type:
    """Return the class that a generated one stands for, and any other class as it is."""
    return kind.__dict__.get(_ORIGINAL, kind)


def _corrected(kind: type) -> type:
    if (original := original_class(kind)) is not kind and not is_dynamo_compiling():
        Corrections.count += 1
    return original


def unfused_type(*args: Any, **kwargs: Any) -> Any:
    """Do what `type` does for converted code, in which `type(layer) is Cell` must stay true."""
    if len(args) == 1 and not kwargs:
        return _corrected(type(args[0]))
    if len(args) == 3 and isinstance(args[2], dict):
        caller: Any = inspect.currentframe()
        args = *args[:2], {"__module__": caller.f_back.f_globals.get("__name__")} | args[2]
    return type(*args, **kwargs)


def unfused_super(kind: Any, *args: Any) -> Any:
    """Do what `super` does with arguments, where the first may be `self.__class__`."""
    return super(_corrected(kind) if isinstance(kind, StandIn) else kind, *args)


class StandIn(type):
    """The metaclass of a generated subclass, which equals its base and shares its attributes.

    So `type(layer) == Cell`, `table[type(layer)]` and `type(self).count += 1` keep their meaning.
    """

    def mro(cls) -> list[type]:
        own, *bases = super().mro()
        return [own, _Unannounced, *(base for base in bases if base is not _Unannounced)]

    def __eq__(cls, other: object) -> bool:
        return isinstance(other, type) and original_class(cls) is original_class(other)

    def __hash__(cls) -> int:
        return type.__hash__(original_class(cls))

    def __subclasscheck__(cls, other: type) -> bool:
        return type.__subclasscheck__(original_class(cls), other)

    def __instancecheck__(cls, instance: Any) -> bool:
        return type.__instancecheck__(original_class(cls), instance)

    @property
    def __signature__(cls) -> inspect.Signature:
        return inspect.signature(next(own for own in cls.__mro__ if _is_written(own)))

    def __setattr__(cls, name: str, value: Any) -> None:
        if (original := original_class(cls)) is cls:
            super().__setattr__(name, value)
        else:
            setattr(original, name, value)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if (original := original_class(cls)) is cls:
            return super().__call__(*args, **kwargs)
        return original(*args, **kwargs)


class _Unannounced:
    """Hides a subclass from its base's `__init_subclass__`, which may fill a registry."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def _is_written(kind: type) -> bool:
    return not isinstance(kind, StandIn) and kind is not _Unannounced


def _reduce_class(kind: type) -> Any:
    """Have a pickle of a generated class give the original, and name nothing of ours."""
    original = original_class(kind)
    return kind.__qualname__ if original is kind else (operator.getitem, ([original], 0))


@cache
def _metaclass(meta: type) -> type:
    if issubclass(meta, StandIn):
        return meta
    copyreg.pickle(combined := type(meta.__name__, (StandIn, meta), {}), _reduce_class)
    return combined


def stand_in(original: type, members: dict[str, Any], *bases: type) -> type:
    """Return a subclass with these members, and with its base's name, module and layout.

    No code of the base's own metaclass runs.

    Args:
        original: The class that it stands for.
        members: What it defines.
        bases: Further bases, which come after `original` when an attribute is looked up.
    """
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace = names | members | {"__slots__": (), _ORIGINAL: original}
    meta: Any = _metaclass(type(original))
    create: Any = ABCMeta.__new__ if issubclass(meta, ABCMeta) else type.__new__
    parents = bases if any(issubclass(base, original) for base in bases) else (original, *bases)
    return create(meta, original.__name__, parents, namespace)
