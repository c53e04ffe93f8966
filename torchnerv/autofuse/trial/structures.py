"""Takes apart the tuples, lists, dicts and plain objects that hold tensors, and makes new ones."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from types import MemberDescriptorType
from typing import Any

import torch
from torch import nn

from torchnerv.compiler.frontend.effects.classes import native_classes
from torchnerv.utils.recent import cache_while_alive

_STAND_INS = __name__.rpartition(".")[0]


@cache_while_alive
def _slots(kind: type) -> list[str] | None:
    """Return the slots of a class whose instances are no more than their attributes, or None."""
    is_special = issubclass(kind, nn.Module | type | Enum) or kind.__module__.startswith(_STAND_INS)
    if is_special or len(native_classes(kind)) > 1 or kind is object or hasattr(kind, "__del__"):
        return None
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, member in members if type(member) is MemberDescriptorType]


def parts_of(item: Any) -> dict[Any, Any] | None:
    """Return the entries or attributes of a container, or None if it cannot be made again."""
    if (kind := type(item)) is dict or kind is OrderedDict:
        return dict(item)
    if kind is list or kind is deque or (issubclass(kind, tuple) and kind is not torch.Size):
        return None if getattr(item, "__dict__", None) else dict(enumerate(item))
    if (slots := _slots(kind)) is None:
        return None
    filled = {name: getattr(item, name) for name in slots if hasattr(item, name)}
    return filled | object.__getattribute__(item, "__dict__") if kind.__dictoffset__ else filled


def maker_of(like: Any) -> Callable[[dict[Any, Any]], Any]:
    """Return what makes a container like another, of entries. None of its class's code runs."""
    return partial(_made, type(like), like.maxlen if type(like) is deque else None)


def _made(kind: Any, most: int | None, parts: dict[Any, Any]) -> Any:
    if kind is dict or kind is OrderedDict:
        return kind(parts)
    if kind is deque:
        return deque(parts.values(), most)
    if kind is list or kind is tuple or hasattr(kind, "n_sequence_fields"):
        return kind([*parts.values()])
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts.values())
    made, slots = object.__new__(kind), _slots(kind) or ()
    for name, value in parts.items():
        if name in slots:
            object.__setattr__(made, name, value)
        else:
            object.__getattribute__(made, "__dict__")[name] = value
    return made


def holders_of(container: Any) -> set[int]:
    """Return the ids under which a change to a container's entries or attributes is noted."""
    if type(container).__dictoffset__:
        return {id(container), id(object.__getattribute__(container, "__dict__"))}
    return {id(container)}


def count_in(item: Any, wanted: Any, is_leaf: Callable[[Any], bool]) -> int:
    """Return how often an object is inside nested containers."""
    parts = None if is_leaf(item) else parts_of(item)
    return (item is wanted) + sum(count_in(x, wanted, is_leaf) for x in (parts or {}).values())


def leaves_of(item: Any, is_leaf: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Yield all that is inside nested containers, and is none itself."""
    if (is_leaf and is_leaf(item)) or (parts := parts_of(item)) is None:
        yield item
    else:
        for part in parts.values():
            yield from leaves_of(part, is_leaf)
