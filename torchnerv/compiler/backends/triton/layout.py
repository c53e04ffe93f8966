"""The arguments of a pass's kernels, and where each of its values lies in memory.

| Buffer | Holds |
| --- | --- |
| `tape`, `chunk` | A row of bytes for each frame of the call. |
| `shared` | A row for each row of the batch, with what torch's products in the loop use. |
| `scratch` | A row for each row of each program, with what only that program needs. |
| `weight_grad0` | Each row's own sum, which torch then adds up. |
| `weight_grad0_all` | The sum of what is scattered by an index. |
"""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch

from torchnerv.compiler.backends.triton.strategy import Strategy, padded
from torchnerv.compiler.ir.loop import ROLES, SUMS, first_of, last_of
from torchnerv.compiler.ir.schedule import Phase, room_of
from torchnerv.compiler.ir.values import Value

_ALIGNMENT = 16  # bytes, which cuBLAS wants for its fastest kernels


class Row(NamedTuple):
    """Arrays side by side, with the offset of each and the `width` of all in bytes."""

    offsets: dict[Hashable, int]
    width: int


def row_of(sizes: Mapping[Hashable, int]) -> Row:
    """Return a row for arrays of so many bytes, in which each is aligned for its elements."""
    alignments = {key: min(_ALIGNMENT, padded(size)) for key, size in sizes.items()}
    offsets, width = {}, 0
    for key in sorted(sizes, key=lambda key: -alignments[key]):
        offsets[key] = width
        width += sizes[key] + -sizes[key] % alignments[key]
    return Row(offsets, width + -width % max(alignments.values(), default=1))


def bytes_of(array: Value) -> int:
    return math.prod(room_of(array)) * array.dtype.itemsize


class BufferMap:
    """What all kernels of one strategy agree on.

    Attributes:
        rows: Of the buffers that torch's products also use.
        tensors: The caller's leaves that are read or written, but for the sums.
        sums: For each buffer of a sum, its leaf.
        sums_by_group: Those to which a phase outside the loop adds, in groups of steps.
        parameters: The dtype of each argument that is a tensor, and None for each integer.
    """

    def __init__(self, strategy: Strategy) -> None:
        schedule = self._schedule = strategy.schedule
        places, by_torch = schedule.places, schedule.products(Phase.LOOP)
        shared = [
            x.array for p in by_torch for x in (p.result, p.operand) if strategy.kind == "graph"
        ]
        self._shared = set(shared)
        chunk = (array for array, place in places.items() if place.buffer == "chunk")
        self.rows = {
            name: row_of({places[array]: bytes_of(array) for array in arrays})
            for name, arrays in (("tape", schedule.tape), ("chunk", chunk), ("shared", shared))
        }
        ends = [end(carry) for carry in schedule.carries for end in (first_of, last_of)]
        own = [x for x, place in places.items() if not x.args and place.buffer == x.name]
        weights = [p.weight for p in by_torch if strategy.kind == "dot"]
        self.tensors = [x for x in dict.fromkeys([*ends, *own, *weights]) if x.op not in SUMS]
        self.sums, self.sums_by_group = dict[str, Value](), set[str]()
        for store in (store for nest in schedule.nests() for store in nest.stores):
            if (target := store.target.array).op in SUMS:
                self.sums[name := sum_name(target, store.element.op == "at")] = target
                if store.phase != Phase.LOOP:
                    self.sums_by_group.add(name)
        values = (value for nest in schedule.nests() for value in nest.values())
        self.numbers = [*dict.fromkeys(value for value in values if value.op == "number")]

        self.parameters: dict[str, torch.dtype | None] = dict.fromkeys(
            ["steps", "batch", "reverse", "ragged", *map(number_name, self.numbers)]
        )
        self.parameters["lengths"] = torch.int64
        self.parameters |= dict.fromkeys([*self.rows, "scratch"], torch.uint8)
        self.parameters |= {name: target.dtype for name, target in self.sums.items()}
        for x in self.tensors:
            self.parameters |= {x.name: x.dtype, **dict.fromkeys(stride_names(x))}

    def buffer(self, array: Value) -> str:
        """Return the name of the buffer or of the caller's tensor that holds a value."""
        if array.op in (*SUMS, "first", "last", "weight"):
            return array.name
        buffer = "shared" if array in self._shared else self._schedule.places[array].buffer
        return "scratch" if buffer in ("local", "step", "carry", "next") else buffer

    def offset(self, array: Value) -> int:
        """Return the bytes before a value in the rows of its buffer."""
        return self.rows[self.buffer(array)].offsets[self._schedule.places[array]]


def sum_name(target: Value, is_scattered: bool) -> str:
    return f"{target.name}_all" if is_scattered and target.op == "weight_grad" else target.name


def number_name(number: Value) -> str:
    return number.name.replace("-", "_")


def stride_names(tensor: Value) -> list[str]:
    axes = ("step", "row")[2 - ROLES[tensor.op].axes :]
    return [f"{tensor.name}_{axis}" for axis in axes]
