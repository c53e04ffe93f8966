"""Nested containers, such as a batch or a recurrent state."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from torchnerv._compat.tensors import pytree

T = TypeVar("T")


def mapped(function: Callable[[Any], Any], kind: type, tree: Any) -> Any:
    """Return a copy of `tree` in which `function` has replaced everything of that `kind`.

    This is torch's `tree_map`, which here also enters the dataclasses, mappings and lists of
    users' own classes without their being registered.
    """

    def visit(leaf: Any) -> Any:
        own: Any = type(leaf)
        if isinstance(leaf, kind):
            return function(leaf)
        if isinstance(leaf, Mapping):
            return own(mapped(function, kind, dict(leaf)))
        if isinstance(leaf, list | tuple):
            return own(mapped(function, kind, list(leaf)))
        if dataclasses.is_dataclass(own):
            leaf = copy.copy(leaf)
            for name in (field.name for field in dataclasses.fields(own)):
                if hasattr(leaf, name):  # `object` also writes to a frozen one
                    object.__setattr__(leaf, name, mapped(function, kind, getattr(leaf, name)))
        return leaf

    return pytree.tree_map(visit, tree)


def leaves(kind: type[T], tree: Any) -> list[T]:
    """Return everything of that `kind` in `tree`, in the order in which `mapped` visits it."""
    found: list[T] = []
    mapped(found.append, kind, tree)
    return found


def tensors_of(tree: Any) -> list[Tensor]:
    return leaves(Tensor, tree)
