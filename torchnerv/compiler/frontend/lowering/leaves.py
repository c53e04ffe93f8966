"""The leaves of a lowered loop, and how each is made of a call's tensors and numbers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv.compiler.frontend.recording.trace import Outside, Slot
from torchnerv.compiler.ir.values import Shape, Value, constant, leaf, make, resized


class Batch(NamedTuple):
    """Where a tensor has its rows: in an axis of `outer * size * inner`, in that order."""

    axis: int
    inner: int
    size: int

    def rows_first(self, tensor: Tensor, leading: int = 0) -> Tensor:
        """Return the tensor as `[size, ...]`, after its `leading` axes."""
        if self.axis == 0 and tensor.shape[leading] == self.size:
            return tensor
        axis = self.axis + leading
        return tensor.unflatten(axis, (-1, self.size, self.inner)).movedim(axis + 1, leading)


class Scalar(NamedTuple):
    """A float among an operation's arguments, which may be another at the next call."""

    slot: Slot


class Source(NamedTuple):
    """A tensor from outside as a leaf takes it: with no repeats, dense, and with its rows first."""

    slot: Slot
    layout: Outside
    batch: Batch | None = None

    def take(self, values: list[Any], device: torch.device) -> Tensor:
        tensor: Tensor = values[self.slot.number]
        if tensor.device != device:  # a scalar on the host, which torch lets any device read
            known = not tensor.requires_grad
            tensor = (
                torch.full_like(tensor, tensor.item(), device=device)
                if known
                else tensor.to(device)
            )
        for axis in self.layout.repeated:
            tensor = tensor.narrow(axis, 0, 1)
        tensor = tensor.mT if self.layout.transposed else tensor
        return (self.batch.rows_first(tensor) if self.batch else tensor).contiguous()


class Draw(NamedTuple):
    """Random numbers that a step draws, which are `rand` or `randn` of a shape."""

    function: Callable[..., Tensor]
    shape: Shape
    dtype: torch.dtype
    generator: Scalar | None


class Leaves:
    """Makes the leaves of one loop for all that its step is not given, and notes what it assumes.

    Args:
        inputs: The number of the step's own `input` leaves. Those of random numbers follow.
        is_standalone: Whether the loop is for code that runs without torch, a frame at a time. No
            plain loop can then take over, and memory is scarce.

    Attributes:
        numbers: For each `number` leaf, its `Scalar` or its value. Those of a custom backward
            pass count down from -1, so that the others do not depend on them.
        noises: For each leaf of random numbers, the number of its draw and where that has rows.
        given: For the leaf of each tensor that the step is given, that tensor's position.
        row_numbers: The leaf that holds each row's place in the batch.
        pools: For each `pooled` leaf, the reduction over the batch that it is, and of what.
        required: All that must hold at every frame, or the plain loop takes over. With each is
            whether that loop would then raise an error.
        may_sum_rows: Whether a sum over the batch may be left to the sum over all frames.
        has_summed_rows: Whether one was.
    """

    def __init__(self, inputs: int = 0, is_standalone: bool = False) -> None:
        self.is_standalone = is_standalone
        self._inputs, self.row_numbers = inputs, make("row", (), (), torch.int64, 0)
        self.given: dict[Value, int] = {}
        self.draws: list[Draw] = []
        self.noises: dict[Value, tuple[int, Batch | None]] = {}
        self.pools: dict[Value, tuple[str, Value]] = {}
        self.required: dict[Value, bool] = {}
        self.sources: dict[Value, Source] = {}
        self.numbers: dict[int, Scalar | float] = {}
        self.in_backward, self._counts = False, [0, 0]
        self.may_sum_rows = self.has_summed_rows = False
        self._known: dict[tuple[Source, Shape], Value] = {}

    def _leaf(self, source: Source, shape: Shape) -> Value:
        if (source, shape) not in self._known:
            op = "row" if source.batch else "weight"
            number = sum(own.op == op for own in (self.row_numbers, *self.sources))
            self._known[source, shape] = make(op, (), shape, source.layout.dtype, number)
            self.sources[self._known[source, shape]] = source
        return self._known[source, shape]

    def outside(self, slot: Slot, layout: Outside) -> Value:
        shape = tuple(1 if axis in layout.repeated else n for axis, n in enumerate(layout.shape))
        order = list(range(len(shape)))
        if layout.transposed:
            order[-2:] = order[-1], order[-2]
        dense = self._leaf(Source(slot, layout), tuple(shape[axis] for axis in order))
        return dense.transpose(order).broadcast(tuple(layout.shape))

    def reshaped(self, weight: Value, shape: Shape) -> Value:
        """Return a leaf for the same memory as a weight's, with another shape."""
        return self._leaf(self.sources[weight], shape)

    def by_row(self, weight: Value, batch: Batch) -> Value:
        """Return the leaf for one row's part of a weight, or of random numbers."""
        shape = resized(weight.shape, batch.axis, weight.shape[batch.axis] // batch.size)
        if weight in self.noises:
            return self._noise(self.noises[weight][0], shape, batch)
        return self._leaf(self.sources[weight]._replace(batch=batch), shape)

    def _noise(self, number: int, shape: Shape, batch: Batch | None) -> Value:
        known = {source: own for own, source in self.noises.items()}
        fresh = make("input", (), shape, self.draws[number].dtype, self._inputs + len(known))
        self.noises[own := known.get((number, batch), fresh)] = number, batch
        return own

    def noise(self, draw: Draw) -> Value:
        self.draws.append(draw)
        return self._noise(len(self.draws) - 1, draw.shape, None)

    def pooled(self, how: str, value: Value) -> Value:
        self.pools[result := leaf("pooled", len(self.pools), value)] = how, value.detach()
        return result

    def require(self, condition: Value, or_fail: bool = False) -> None:
        self.required[condition] = or_fail

    def number(self, number: Scalar | float, dtype: torch.dtype) -> Value:
        if isinstance(number, bool):
            return constant(number, dtype)
        key = -1 - self._counts[1] if self.in_backward else self._counts[0]
        self._counts[self.in_backward] += 1
        self.numbers[key] = number
        if dtype.is_floating_point or isinstance(number, int):
            return make("number", (), (), dtype, key)
        return make("number", (), (), torch.float64, key).cast(dtype)
