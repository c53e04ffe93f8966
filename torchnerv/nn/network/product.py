"""A `Linear` in parts: what can be computed for all steps at once, and what a loop must add."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv.nn.network.graph import Edge
from torchnerv.nn.network.schedule import Part, Product
from torchnerv.nn.network.timeline import joined
from torchnerv.ops.checks import checked_ids
from torchnerv.ops.library import transforms_active


def _columns(weight: Tensor, parts: Sequence[Part]) -> Tensor:
    return joined([weight[:, part.columns] for part in parts], 1)


def _working_dtype(weight: Tensor) -> torch.dtype:
    cast = weight.dtype != torch.float64 and torch.is_autocast_enabled(weight.device.type)
    return torch.get_autocast_dtype(weight.device.type) if cast else weight.dtype


def outer_sum(
    layer: nn.Linear, product: Product, read: Callable[[Edge], Tensor], rows: int
) -> Tensor:
    """The bias and all parts but the inner ones, for every row."""
    weight, total = layer.weight, layer.bias
    if product.outer:
        x = joined([read(part.edge) for part in product.outer], 1)
        total = F.linear(x, _columns(weight, product.outer), total)
    for edge, columns in product.looked_up:
        ids = checked_ids(read(edge).long(), columns.stop - columns.start)
        found = F.embedding(ids, weight[:, columns].t())
        total = found if total is None else found + total
    total = weight.new_zeros(()) if total is None else total
    return total.to(_working_dtype(weight)).expand(rows, len(weight))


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
        self, layer: nn.Linear, product: Product, read: Callable[[Edge], Tensor], sizes: list[int]
    ) -> None:
        sums = outer_sum(layer, product, read, sum(sizes))
        self._weight = _columns(layer.weight, product.inner).to(sums.dtype)
        traced = transforms_active() or torch.compiler.is_compiling() or torch.jit.is_tracing()
        self._tape: list[Any] | None = None
        if self._weight.requires_grad and torch.is_grad_enabled() and len(sizes) > 1 and not traced:
            self._tape = [None] * len(sizes)
            sums = _Sums.apply(sums, self._weight, self._tape)
        self._sums = sums.split(sizes)

    def __call__(self, turn: int, parts: Sequence[Tensor]) -> Tensor:
        x = joined(parts, 1)
        if self._tape is None:
            return torch.addmm(self._sums[turn], x, self._weight.t())
        x = x.to(self._weight.dtype)
        self._tape[turn] = x.detach()
        return _Turn.apply(self._sums[turn], x, self._weight)
