"""Runs a recorded step again on other tensors, by the very operators that torch has run for it.

Nothing is lowered and none of the step's Python runs, so this is a reference for the lowering.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.frontend.lowering import draws
from torchnerv.compiler.frontend.recording.custom_functions import Custom, interleaved
from torchnerv.compiler.frontend.recording.events import tensors_in
from torchnerv.compiler.frontend.recording.trace import Literal, Operation, Slot
from torchnerv.compiler.ir.values import HALVES


def dropped(x: Tensor, chance: float, kept: Tensor) -> Tensor:
    """Return the first result of `native_dropout`, given its second."""
    return x * kept * (1 / (1 - chance) if chance < 1 else 0)


def decoded(item: Any, values: list[Any]) -> Any:
    """Return an operation's arguments, given the value of each slot."""
    if isinstance(item, Slot):
        return values[item.number]
    if isinstance(item, Literal):
        return item.value
    return [decoded(x, values) for x in item] if type(item) is tuple else item


def _run(operation: Operation, values: list[Any], drawn: Iterator[Tensor]) -> None:
    operator, encoded, named, grad_enabled, slots = operation
    if operator.is_test:
        return
    args, kwargs = decoded(encoded, values), {key: decoded(x, values) for key, x in named}
    draw: Any = next(drawn) if operator.is_random else None
    with torch.set_grad_enabled(grad_enabled and torch.is_grad_enabled()):
        if operator.name == "native_dropout":
            result: Any = dropped(args[0], args[1], draw), draw
        elif operator.pure in draws.ENTRIES:
            targets = operator.written(args, kwargs)
            result = targets[0].copy_(draw) if targets else draw.clone()
        elif operator.name in ("addmm", "baddbmm", "addmv") and args[0].dtype in HALVES:
            # A kernel rounds the product before it adds, and that would tip some thresholds.
            product = operator.op(*args, **kwargs | {"beta": 0})
            result = product + args[0] * beta if (beta := kwargs.get("beta", 1)) else product
        elif operator.name == "_scaled_dot_product_efficient_attention":
            # The recorded step may have had no gradients, and then kept nothing for them.
            result = operator.op(*args[:4], True, *args[5:], **kwargs)
        elif operator.name in ("view", "_unsafe_view"):  # these tensors may have other strides
            result = args[0].reshape(args[1])
        else:
            result = operator.op(*args, **kwargs)
    for slot, tensor in zip(slots, tensors_in(result), strict=True):
        values[slot.number] = tensor.detach() if operator.is_view and not grad_enabled else tensor


class _WithRecordedBackward(torch.autograd.Function):
    """Gives the results of a custom `Function` the backward pass that was recorded for it."""

    @staticmethod
    def forward(ctx: Any, custom: Custom, values: list[Any], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.custom, ctx.values = custom, list(values)
        return tuple(values[slot.number].clone() for slot in custom.results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        custom, values = ctx.custom, list(ctx.values)
        for slot, cotangent in zip(custom.cotangents, cotangents, strict=True):
            values[slot.number] = cotangent.clone()
        for operation in custom.operations:
            _run(operation, values, iter(()))
        return None, None, *(values[gradient.number] for _, gradient in custom.gradients)


def rerun(
    operations: Sequence[Operation],
    customs: Sequence[Custom],
    values: list[Any],
    drawn: Iterator[Tensor],
) -> None:
    """Replace the value of each slot that the operations make.

    Args:
        drawn: The result of each random operation in turn, which for dropout is its mask.
    """
    for item in interleaved(operations, customs):
        if isinstance(item, Custom):
            inputs = (values[source.number] for source, _ in item.gradients)
            results = _WithRecordedBackward.apply(item, values, *inputs)
            for slot, tensor in zip(item.results, results, strict=True):
                values[slot.number] = tensor
        else:
            _run(item, values, drawn)
