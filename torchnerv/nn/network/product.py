"""A `Linear` in parts: what can be computed for all steps at once, and what a loop must add."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv._compat.modes import transforms_active
from torchnerv.nn.network.schedule import Part, Product
from torchnerv.nn.network.stretches import sum_of_products
from torchnerv.nn.network.timeline import joined
from torchnerv.nn.network.values import Values
from torchnerv.utils.operators import product_dtype, recording
from torchnerv.utils.ranges import checked_ids

_PARTED_FROM = 2**16  # values in each part of an input. Fewer are quicker to copy together.


def columns_of(weight: Tensor, parts: Sequence[Part]) -> Tensor:
    return joined([weight[:, part.columns] for part in parts], 1)


def _traced() -> bool:
    return (
        transforms_active()
        or torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or recording()
    )


def _worth_parting(parts: Sequence[Part], rows: int, outputs: int) -> bool:
    """A product for each part passes over the result once more, but copies no input."""
    narrowest = min(columns.stop - columns.start for _, columns in parts)
    copied = len(parts) > 1 or parts[0].edge.delay != 0
    return copied and rows * narrowest >= _PARTED_FROM and 2 * narrowest >= outputs


def outer_sum(layer: nn.Linear, product: Product, values: Values) -> Tensor:
    """The bias and all parts but the inner ones, for every row."""
    weight, dtype, shape = layer.weight, product_dtype(layer.weight), (values.rows, -1)
    total: Tensor = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias
    if product.outer and not _traced() and _worth_parting(product.outer, values.rows, len(weight)):
        parts = [(columns, values.stretches(edge)) for edge, columns in product.outer]
        total = sum_of_products(total.to(dtype).expand(shape), weight, parts)
    elif product.outer:
        x = joined([values.read(part.edge) for part in product.outer], 1)
        total = F.linear(x, columns_of(weight, product.outer), layer.bias)
    for edge, columns in product.looked_up:
        ids = checked_ids(values.read(edge).long(), columns.stop - columns.start)
        total = F.embedding(ids, weight[:, columns].t()) + total
    return total.to(dtype).expand(shape)


class _Sums(torch.autograd.Function):
    """Passes on what each turn of a loop adds its product to.

    The gradient that comes back is that of all those products, so the weight's is one product of it
    with the turns' inputs, which the loop puts on `tape`.
    """

    @staticmethod
    def forward(ctx: Any, sums: Tensor, weight: Tensor, tape: list[Tensor]) -> Tensor:
        ctx.tape = tape
        return sums.view_as(sums)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if torch.is_grad_enabled():
            return gradient, None, None
        return gradient, gradient.t() @ joined(ctx.tape), None


class _Turn(torch.autograd.Function):
    """`sums + x @ weight.T`. Only a backward pass that builds a graph gets the weight's gradient
    here: the tape is detached, since it would otherwise keep itself alive."""

    @staticmethod
    def forward(ctx: Any, sums: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.addmm(sums, x, weight.t())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        for_x = gradient @ weight if ctx.needs_input_grad[1] else None
        return gradient, for_x, gradient.t() @ x if torch.is_grad_enabled() else None


class LoopProduct:
    """A `Linear` on a cycle, for turns of `sizes` rows each."""

    def __init__(
        self, layer: nn.Linear, product: Product, values: Values, sizes: list[int]
    ) -> None:
        sums = outer_sum(layer, product, values)
        self._weight = columns_of(layer.weight, product.inner).to(sums.dtype).contiguous()
        learning = self._weight.requires_grad and torch.is_grad_enabled()
        self._tape: list[Any] | None = None
        if learning and len(sizes) > 1 and not _traced():
            unused = self._weight.new_zeros(()).expand(max(sizes), self._weight.shape[1])
            by_size = {size: unused[:size] for size in set(sizes)}  # for turns that ran elsewhere
            self._tape = [by_size[size] for size in sizes]
            sums = _Sums.apply(sums, self._weight, self._tape)
        self._sums = sums.split(sizes)

    def __call__(self, turn: int, parts: Sequence[Tensor]) -> Tensor:
        x = joined(parts, 1)
        if self._tape is None:
            return torch.addmm(self._sums[turn], x, self._weight.t())
        x = x.to(self._weight.dtype)
        self._tape[turn] = x.detach()
        return _Turn.apply(self._sums[turn], x, self._weight)
