"""Tells whether the objects of a loop's run are like those of an earlier one.

Each call of a fused loop asks that, so all objects of one sort are compared at once.
"""

import struct
from collections.abc import Callable, Container, Sequence
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.tensors import base_of, tensor_guard
from torchnerv.autofuse.reuse.walk import VALUES, Walk, is_unique
from torchnerv.autofuse.trial.frames import packed_strides
from torchnerv.compiler.frontend.recording.signature import first_places
from torchnerv.loops.graphs.constant_work import NotRepeatable

_is_leaf = attrgetter("is_leaf")


def _taker(positions: Sequence[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    """Return a function that takes the objects at some positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda objects: (*map(objects.__getitem__, positions),)


def _sharing(tensors: Sequence[Tensor]) -> list[Any]:
    """Return which tensors have the same memory and history, and how far apart they lie in it."""
    firsts = first_places(map(id, map(Tensor.untyped_storage, tensors)))
    found: list[Any] = [*map(_is_leaf, tensors)]
    for position, first in enumerate(firsts):
        if position != first:
            a, b = tensors[first], tensors[position]
            wholes = [x if base_of(x) is None else base_of(x) for x in (a, b)]
            found += position, first, b.data_ptr() - a.data_ptr(), wholes[0] is wholes[1]
    return found


def _layout(tensor: Tensor, axis: int) -> Any:
    """Return all that a step can learn from its frames' strides, by whether `reshape` copies."""
    if tensor.is_contiguous():
        return None
    shape = [*tensor.shape]
    shape[axis] = 2
    return packed_strides(shape, tensor.stride())


class Guards:
    """What a walk has found, in a form that keeps no tensor and none of the user's objects alive.

    Two runs are alike if they have the same numbers, texts, classes and code in the same places,
    if their tensors differ only in their values, and if the same objects are one and the same.

    Args:
        axes: By their ids, the tensors that may also differ in their length, with that axis.
        free: The positions of the numbers that may differ.
    """

    def __init__(self, walk: Walk, axes: dict[int, int], free: Container[int]) -> None:
        objects, self._links = walk.objects, walk.links
        values, floats, unique, others = (list[int]() for _ in range(4))
        for position, item in enumerate(objects):
            if position in free:
                continue
            if type(item) in VALUES:
                (floats if type(item) is float else values).append(position)
            elif is_unique(item):
                unique.append(position)
            elif id(item) in walk.entered:
                others.append(position)
        tensors = [k for k in walk.entered.values() if issubclass(type(objects[k]), Tensor)]
        bare = [k for k in walk.empty if issubclass(type(objects[k]), Tensor)]
        if any(objects[k].layout != torch.strided or objects[k].is_nested for k in tensors):
            raise NotRepeatable
        self._values, self._floats, self._unique, self._others, self._tensors = map(
            _taker, (values, floats, unique, others, tensors)
        )
        self._bare, self._empty = _taker(bare), _taker(sorted({*walk.empty} - {*bare}))
        self._pack = struct.Struct(f"{len(floats)}d").pack  # which tells -0.0 from 0.0
        self._kinds, self._same = [*map(type, objects)], self._unique(objects)
        self._timed = [(walk.entered[key], axis) for key, axis in axes.items()]
        given = self._tensors(objects)
        self._are_alike = tensor_guard(given, [axes.get(id(x)) for x in given])
        self._facts = self._facts_of(objects)

    def _facts_of(self, objects: list[Any]) -> tuple[Any, ...]:
        return (
            self._values(objects),
            self._pack(*self._floats(objects)),
            first_places(map(id, self._others(objects))),
            _sharing(self._tensors(objects)),
            [_layout(objects[position], axis) for position, axis in self._timed],
        )

    def matched(self, roots: Sequence[Any]) -> list[Any] | None:
        """Return the objects in the order of the walk, if they are like those that it has found."""
        objects = [*roots]
        try:
            for position, kind, reader, end in self._links:
                if type(item := objects[position]) is not kind:
                    return None
                objects += reader(item)
                if len(objects) != end:
                    return None
        except KeyError:
            return None
        is_alike = (
            all(map(is_, map(type, objects), self._kinds))
            and all(map(is_, self._unique(objects), self._same))
            and not (any(self._empty(objects)) or any(map(vars, self._bare(objects))))
            and self._are_alike(*self._tensors(objects))
            and self._facts_of(objects) == self._facts
        )
        return objects if is_alike else None
