"""The leaves of a lowered loop, and how each is made of a call's tensors and numbers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv.ops.scan.frontend.trace import Outside, Slot
from torchnerv.ops.scan.ir import Shape, Value, constant, make, resized


class Batch(NamedTuple):
    """Where a tensor has its rows: in an axis of `outer * size * inner`, in that order."""

    axis: int
    inner: int
    size: int

    def rows_first(self, tensor: Tensor) -> Tensor:
        """Return the tensor as `[size, ...]`."""
        if self.axis == 0 and len(tensor) == self.size:
            return tensor
        return tensor.unflatten(self.axis, (-1, self.size, self.inner)).movedim(self.axis + 1, 0)


class Scalar(NamedTuple):
    """A float among an operation's arguments, which may be another at the next call."""

    slot: Slot


class Source(NamedTuple):
    """A tensor from outside as a leaf takes it: with no repeats, dense, and with its rows first."""

    slot: Slot
    layout: Outside
    batch: Batch | None = None

    def take(self, values: list[Any]) -> Tensor:
        tensor: Tensor = values[self.slot.number]
        for axis in self.layout.repeated:
            tensor = tensor.narrow(axis, 0, 1)
        tensor = tensor.mT if self.layout.transposed else tensor
        return (self.batch.rows_first(tensor) if self.batch else tensor).contiguous()


class Leaves:
    """Makes the `weight`, `row` and `number` leaves of one loop.

    Attributes:
        numbers: For each `number` leaf, its `Scalar` or its value.
        may_sum_rows: Whether a sum over the batch may be left to the sum over all frames.
        has_summed_rows: Whether one was.
    """

    def __init__(self) -> None:
        self.sources: dict[Value, Source] = {}
        self.numbers: list[Scalar | float] = []
        self.may_sum_rows = self.has_summed_rows = False
        self._known: dict[tuple[Source, Shape], Value] = {}

    def _leaf(self, source: Source, shape: Shape) -> Value:
        if (source, shape) not in self._known:
            op = "row" if source.batch else "weight"
            number = sum(leaf.op == op for leaf in self.sources)
            leaf = self._known[source, shape] = make(op, (), shape, source.layout.dtype, number)
            self.sources[leaf] = source
        return self._known[source, shape]

    def outside(self, slot: Slot, layout: Outside) -> Value:
        shape = tuple(1 if axis in layout.repeated else n for axis, n in enumerate(layout.shape))
        order = list(range(len(shape)))
        if layout.transposed:
            order[-2:] = order[-1], order[-2]
        leaf = self._leaf(Source(slot, layout), tuple(shape[axis] for axis in order))
        return leaf.transpose(order).broadcast(tuple(layout.shape))

    def reshaped(self, weight: Value, shape: Shape) -> Value:
        """Return a leaf for the same memory as a weight's, with another shape."""
        return self._leaf(self.sources[weight], shape)

    def by_row(self, weight: Value, batch: Batch) -> Value:
        """Return the leaf for one row's part of a weight."""
        shape = resized(weight.shape, batch.axis, weight.shape[batch.axis] // batch.size)
        return self._leaf(self.sources[weight]._replace(batch=batch), shape)

    def number(self, number: Scalar | float, dtype: torch.dtype) -> Value:
        if isinstance(number, bool):
            return constant(number, dtype)
        self.numbers.append(number)
        if dtype.is_floating_point or isinstance(number, int):
            return make("number", (), (), dtype, len(self.numbers) - 1)
        return make("number", (), (), torch.float64, len(self.numbers) - 1).cast(dtype)
