"""The reference's time loop for half precision: only the products are rounded to it.

The gates, the state between steps and the sums of the weights' gradients stay in float32.
"""

from typing import Any

import torch
from torch import Tensor

from torchnerv.ops.rnn import reference
from torchnerv.ops.rnn.call import LayerCall
from torchnerv.ops.rnn.cells import TorchMath


class _Rounded(torch.autograd.Function):
    """Stands for a weight in one product, by a rounded copy that all steps share.

    A cast at each step would keep a copy for each. One cast before the loop would make autograd
    add up the steps' gradients in half precision.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rounded: Tensor) -> Tensor:
        ctx.dtype = weight.dtype
        return rounded.view_as(rounded)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(ctx.dtype), None


class _HalfProducts(TorchMath):
    """The operations of a step, with the factors of each product rounded to `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._rounded: dict[Tensor, Tensor] = {}

    def linear(  # type: ignore[override]
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, rows: slice | None = None
    ) -> Tensor:
        if weight not in self._rounded:
            self._rounded[weight] = weight.detach().to(self.dtype)
        factor = _Rounded.apply(weight, self._rounded[weight])
        product = TorchMath.linear(x.to(self.dtype), factor, None, rows).to(weight.dtype)
        if bias is None:
            return product
        return product + (bias if rows is None else bias[rows])

    def project(self, input: Tensor, w_ih: Tensor, b_ih: Tensor | None) -> Tensor:  # type: ignore[override]
        project = self.linear if input.is_floating_point() else TorchMath.project
        return project(input, w_ih, b_ih)


def layer(call: LayerCall, products: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """Compute `reference.layer`, with the products in the dtype `products` if one is given."""
    return reference.layer(call, TorchMath if products is None else _HalfProducts(products))
