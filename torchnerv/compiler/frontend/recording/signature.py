"""Sums a step's record up in one pass, so that a record which has been traced before is known.

Two records have the same `Trace` if their keys are equal and their tensors are alike in class,
shape, strides, dtype, device and need of a gradient. The values of its slots are then at the same
positions among their tensors and floats.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchnerv.compiler.frontend.recording.events import Event, Reading, tensors_in

_OPTIONS = {
    type(None),
    type(...),
    str,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
}
_shape = attrgetter("shape")
_TRUE, _FALSE, _END = "a true flag", "a false flag", "the end of a list"


class Signature(NamedTuple):
    """What a step has done, and what it has done it with.

    Attributes:
        key: Its operators, their other arguments, and where each tensor and float occurs.
        tensors: The distinct ones, in the order in which they occur. The given ones come first.
        floats: One for each time that one occurs.
        results: The next carry, and `y`.
    """

    key: tuple[Any, ...]
    tensors: list[Tensor]
    floats: list[float]
    results: Sequence[Tensor]


class Opaque(Exception):
    """An argument, such as a generator, is more than a key can tell."""


def add_arguments(
    items: Iterable[Any], key: list[Any], tensors: list[Tensor], floats: list[float]
) -> None:
    """Add some arguments to a key, with a mark for each tensor and float, or raise `Opaque`."""
    for item in items:
        if (kind := type(item)) is Tensor or kind is nn.Parameter:
            tensors.append(item)
            key.append(Tensor)
        elif kind is int or kind in _OPTIONS:
            key.append(item)
        elif kind is float:
            floats.append(item)
            key.append(float)
        elif kind is bool:  # which would equal an integer
            key.append(_TRUE if item else _FALSE)
        elif kind is list or kind is tuple or kind is torch.Size:
            key.append(kind)
            add_arguments(item, key, tensors, floats)
            key.append(_END)
        elif kind is slice:
            key.append(slice)
            add_arguments((item.start, item.stop, item.step), key, tensors, floats)
        else:
            raise Opaque


def first_places(items: Iterable[Hashable]) -> list[int]:
    """Return where each item first occurs."""
    places: dict[Hashable, int] = {}
    return [*map(places.setdefault, items, count())]


def distinct(tensors: list[Tensor]) -> tuple[list[int], list[Tensor]]:
    """Return where each tensor of a list first occurs, and the list without repeats."""
    ids = [*map(id, tensors)]
    return first_places(ids), [*dict(zip(ids, tensors, strict=True)).values()]


def signature(
    given: Sequence[Tensor],
    events: Iterable[Event],
    readings: Iterable[Reading],
    results: Sequence[Tensor],
) -> Signature | None:
    """Return the signature of a record, or None if it has none."""
    key: list[Any] = [len(given), len(results), *map(_shape, given)]
    floats: list[float] = []
    tensors = [*given, *results]
    try:
        for operator, args, kwargs, result, grad_enabled, _ in events:
            key += operator, grad_enabled
            before = len(floats)
            if kwargs:
                key += kwargs
                args = *args, *kwargs.values()
            add_arguments((*args, result), key, tensors, floats)
            if operator.may_have_literals:
                key += map(float.hex, floats[before:])
    except Opaque:
        return None
    for function, args, (_, file, _) in readings:
        tensors += (read := tensors_in(args))
        key += function, file, len(read)
    pattern, tensors = distinct(tensors)
    key += pattern
    key += first_places(map(float.hex, floats))
    return Signature(tuple(key), tensors, floats, results)
