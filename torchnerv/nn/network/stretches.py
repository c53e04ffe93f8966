"""A `Linear` on values that lie in several places, without first copying them together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Stretch(NamedTuple):
    """The rows `taken` of `source` are the rows of a value from `at` on."""

    source: Tensor
    taken: slice
    at: int


class _Term(NamedTuple):
    source: int
    taken: slice
    placed: slice
    columns: slice


class _Products(torch.autograd.Function):
    """Autograd would give each slice a gradient of its source's full size, and then add those."""

    @staticmethod
    def forward(
        ctx: Any, terms: list[_Term], bias: Tensor, weight: Tensor, *sources: Tensor
    ) -> Any:
        ctx.terms = terms
        ctx.save_for_backward(weight, *sources)
        total = bias.clone(memory_format=torch.contiguous_format)
        for source, taken, placed, columns in terms:
            total[placed].addmm_(sources[source][taken], weight[:, columns].t())
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *sources), gradient = ctx.saved_tensors, gradient.contiguous()
        for_weight, *for_sources = (
            tensor.new_zeros(tensor.shape) if needed else None
            for tensor, needed in zip((weight, *sources), ctx.needs_input_grad[2:], strict=True)
        )
        for source, taken, placed, columns in ctx.terms:
            if for_weight is not None:
                for_weight[:, columns].addmm_(gradient[placed].t(), sources[source][taken])
            if (for_source := for_sources[source]) is not None:
                for_source[taken].addmm_(gradient[placed], weight[:, columns])
        return None, gradient, for_weight, *for_sources


def sum_of_products(
    bias: Tensor, weight: Tensor, parts: Sequence[tuple[slice, Sequence[Stretch]]]
) -> Tensor:
    """`bias`, which has a row for each row, plus each part times its columns of the weight."""
    sources = {id(stretch.source): stretch.source for _, part in parts for stretch in part}
    numbers = {key: number for number, key in enumerate(sources)}
    terms = [
        _Term(numbers[id(source)], taken, slice(at, at + taken.stop - taken.start), columns)
        for columns, part in parts
        for source, taken, at in part
    ]
    return _Products.apply(terms, bias, *(t.to(bias.dtype) for t in (weight, *sources.values())))
