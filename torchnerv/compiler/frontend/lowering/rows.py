"""Follows the batch axis through each operation. It is never recognised by its size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from torchnerv.compiler.frontend.lowering.leaves import Batch, Leaves
from torchnerv.compiler.ir import values as ir
from torchnerv.compiler.ir.primitives import PRIMITIVES
from torchnerv.compiler.ir.values import Shape, Value, resized
from torchnerv.compiler.unsupported import Unsupported


class MixesRows(Unsupported):
    """A row of a result depends on another row.

    Attributes:
        unless: For some of the step's given tensors, by their positions, a place of rows that may
            avoid this. They have been taken to be the same for all rows.
    """

    def __init__(self, unless: dict[int, Batch] | None = None) -> None:
        super().__init__("mixes rows", "Each row of the batch must be computed from itself alone")
        self.unless = unless or {}


def _after_reshape(batch: Batch, old: Shape, new: Shape) -> Batch:
    stride = batch.inner * math.prod(old[batch.axis + 1 :])
    for axis, size in enumerate(new):
        low = math.prod(new[axis + 1 :])
        if stride % low == 0 and low * size % (stride * batch.size) == 0:
            return Batch(axis, stride // low, batch.size)
    raise MixesRows


def of_one_row(shape: Shape, batch: Batch | None) -> Shape:
    return resized(shape, batch.axis, shape[batch.axis] // batch.size) if batch else shape


def _split(value: Value, batch: Batch, leaves: Leaves) -> Value:
    """Return one row's part of a value that has so far been taken to be the same for all rows."""
    op, axis, shape = value.op, batch.axis, of_one_row(value.shape, batch)
    if op == "weight" or value in leaves.noises:
        return leaves.by_row(value, batch)
    source = value.args[0] if value.args else value
    if op == "custom" and all(
        own.args or own.op in ("number", "constant") or own in leaves.noises
        for own in ir.ancestors([value])
    ):
        return _split(source, batch, leaves)  # of random numbers alone, which get no gradient
    if op == "custom":
        return _split_custom(value, batch, leaves)
    if op == "placeholder":
        return ir.make(op, (), shape, value.dtype, value.attr)
    if op == "broadcast":
        varies = bool(source.shape) and source.shape[axis] > 1
        return (_split(source, batch, leaves) if varies else source).broadcast(shape)
    if op == "reshape":
        return _split(source, _after_reshape(batch, value.shape, source.shape), leaves).reshape(
            shape
        )
    if op == "transpose":
        return _split(source, batch._replace(axis=value.attr[axis]), leaves).transpose(value.attr)
    along = value.attr[0] if op in ("slice", "argsort") else value.attr
    if op == "gather":
        whole = axis == value.attr or source.shape[axis] == 1
        table = source if whole else _split(source, batch, leaves)
        return ir.gather(table, _split(value.args[1], batch, leaves), value.attr)
    if op in ir.REDUCTIONS:  # along other axes, since this one is longer than 1
        return getattr(_split(source, batch, leaves), op)(value.attr)
    is_along_another = op in ("slice", "concat", "flip", "argsort") and along != axis
    if op in (*PRIMITIVES, "detach") or is_along_another:
        args = [_split(arg, batch, leaves) if arg.shape else arg for arg in value.args]
        return ir.make(op, args, shape, value.dtype, value.attr)
    raise MixesRows


def _split_custom(value: Value, batch: Batch, leaves: Leaves) -> Value:
    """Do the same for a value with a gradient of its own, if that is element-wise."""
    rule: ir.Gradient = value.attr
    inputs = zip(value.args[1:], rule.formulas, strict=False)
    pairs = [(x, formula) for x, formula in inputs if x.op not in ("number", "constant")]
    known = {*rule.captured, rule.cotangent, rule.result}
    steps = ir.ancestors((formula for _, formula in pairs), known.__contains__)
    if not all(own in known or own.op in PRIMITIVES for own in steps):
        raise MixesRows
    split = partial(_split, batch=batch, leaves=leaves)
    result, cotangent, itself = map(split, (value.args[0], rule.cotangent, rule.result))
    return ir.with_gradient(result, cotangent, itself, [(split(x), split(g)) for x, g in pairs])


def _rows_of_arguments(value: Value, batch: Batch) -> list[tuple[Value, Batch]]:
    """Return where the arguments of a value have rows, if it has them at that place."""
    op, args = value.op, value.args
    if op == "reshape":
        try:
            return [(args[0], _after_reshape(batch, value.shape, args[0].shape))]
        except MixesRows:
            return []
    if op == "transpose":
        return [(args[0], batch._replace(axis=value.attr[batch.axis]))]
    if op == "windows" and (beyond := batch.axis - value.attr.axis) >= 0:
        return [(args[0], batch._replace(axis=batch.axis - 1))] if beyond > 1 else []
    if op == "matmul" and batch.axis == len(value.shape) - 1:
        return []
    if op in ("matmul", "custom"):
        args = args[:1]
    elif op == "gather" and batch.axis == value.attr:
        args = args[1:]
    period = batch.size * batch.inner
    long_enough = (arg for arg in args if batch.axis < len(arg.shape))
    return [(arg, batch) for arg in long_enough if arg.shape[batch.axis] % period == 0]


def _rows_of_given(value: Value, batch: Batch, leaves: Leaves) -> dict[int, Batch]:
    """Return where the given tensors that a value is made of must then have theirs."""
    found, waiting = {value: batch}, [value]
    while waiting:
        for arg, place in _rows_of_arguments(own := waiting.pop(), found[own]):
            if arg.batched and arg not in found:
                found[arg] = place
                waiting.append(arg)
    return {k: found[leaf] for leaf, k in leaves.given.items() if leaf in found}


@dataclass(frozen=True)
class Rows:
    """A tensor of the recorded step, as the `value` that it has for one row.

    Its methods take the tensor's own sizes. `batch` is None if it is the same for all rows.
    """

    value: Value
    batch: Batch | None
    leaves: Leaves

    @property
    def shape(self) -> Shape:
        own, batch = self.value.shape, self.batch
        return resized(own, batch.axis, own[batch.axis] * batch.size) if batch else own

    @property
    def rank(self) -> int:
        return len(self.value.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    def like(self, value: Value) -> "Rows":
        """Return a tensor that has its rows where this one has."""
        return replace(self, value=value)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def axes(self, dims: Iterable[int] | int | None) -> list[int]:
        """Return these axes in order, or all if there are none."""
        dims = [dims] if isinstance(dims, int) else dims or range(self.rank)
        return sorted(map(self.axis, dims)) if self.rank else []

    def own_axes(self, dims: Iterable[int] | int | None) -> list[int]:
        """Return such axes, and refuse that of the batch."""
        axes = self.axes(dims)
        if self.batch and self.batch.axis in axes:
            raise MixesRows
        return axes

    def with_batch(self, batch: Batch | None) -> "Rows":
        """Return the same tensor with its rows at that place."""
        if batch == self.batch:
            return self
        if self.batch or not batch or self.shape[batch.axis] % (batch.size * batch.inner):
            raise MixesRows
        try:
            return Rows(_split(self.value, batch, self.leaves), batch, self.leaves)
        except MixesRows:
            raise MixesRows(_rows_of_given(self.value, batch, self.leaves)) from None

    def reshape(self, shape: Sequence[int]) -> "Rows":
        if 0 in shape:
            raise Unsupported("reshapes a tensor that has no elements")
        rest = math.prod(self.shape) // math.prod(size for size in shape if size != -1)
        shape = tuple(rest if size == -1 else size for size in shape)
        batch = self.batch and _after_reshape(self.batch, self.shape, shape)
        return Rows(self.value.reshape(of_one_row(shape, batch)), batch, self.leaves)

    def unsqueeze(self, axis: int) -> "Rows":
        axis %= self.rank + 1
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def without(self, axes: Sequence[int]) -> "Rows":
        """Remove axes of size 1."""
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def permute(self, order: Sequence[int]) -> "Rows":
        batch = self.batch and self.batch._replace(axis=list(order).index(self.batch.axis))
        return Rows(self.value.transpose(order), batch, self.leaves)

    def swapped(self) -> "Rows":
        """Swap the last two axes."""
        return self.permute([*range(self.rank - 2), self.rank - 1, self.rank - 2])

    def expand(self, shape: Sequence[int]) -> "Rows":
        padded = self.reshape((1,) * (len(shape) - self.rank) + self.shape)
        shape = tuple(own if n == -1 else n for n, own in zip(shape, padded.shape, strict=True))
        return padded.like(padded.value.broadcast(of_one_row(shape, padded.batch)))

    def narrow(self, axis: int, start: int, stop: int) -> "Rows":
        if (batch := self.batch) and batch.axis == axis:
            if start % (batch.size * batch.inner) or stop % (batch.size * batch.inner):
                raise MixesRows
            start, stop = start // batch.size, stop // batch.size
        return self.like(self.value.slice(axis, start, stop))

    def _reduced(self, how: str, dims: Iterable[int] | int | None) -> "Rows":
        axes, leaves = self.axes(dims), self.leaves
        value = getattr(self.value, how)(axes)
        if not self.batch or self.batch.axis not in axes:
            return self.like(value)
        if how == "sum" and leaves.may_sum_rows:
            leaves.has_summed_rows = True
            return Rows(value, None, leaves)
        return Rows(leaves.pooled(how, value), None, leaves)

    def sum(self, dims: Iterable[int] | int | None) -> "Rows":
        """Sum over axes, which remain with size 1. That of the batch may only lead to a test."""
        return self._reduced("sum", dims)

    def max(self, dims: Iterable[int] | int | None) -> "Rows":
        return self._reduced("max", dims)


def aligned(parts: Sequence[Rows]) -> tuple[list[Value], Batch | None]:
    """Return the values of tensors that are broadcast together, and where the result has rows."""
    rank = max(part.rank for part in parts)
    parts = [p.reshape((1,) * (rank - p.rank) + p.shape) if 0 < p.rank < rank else p for p in parts]
    if (batch := next((part.batch for part in parts if part.batch), None)) is not None:
        parts = [
            p.with_batch(batch) if p.batch or (p.rank and p.shape[batch.axis] > 1) else p
            for p in parts
        ]
    return [part.value for part in parts], batch


def concat(parts: Sequence[Rows], dim: int) -> Rows:
    parts = [part for part in parts if part.value.size] or parts[:1]
    batch = next((part.batch for part in parts if part.batch), None)
    values = [part.with_batch(batch).value for part in parts]
    return Rows(ir.concat(values, parts[0].axis(dim)), batch, parts[0].leaves)
