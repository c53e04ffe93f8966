"""Passes for a loop whose weights and numbers are known, as they are in an export."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torchnerv.compiler.ir.interpreter import evaluate, outside_values
from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.values import MOVES, Value, constant, dependents, make
from torchnerv.compiler.ir.verifier import verified
from torchnerv.compiler.ir.windows import split

_REPEATING = "broadcast", "windows"


@verified
def with_sums(loop: Loop) -> Loop:
    """Write each `matmul` as a sum of products, which is the form that a convolution has."""

    def as_sum(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op != "matmul":
            return None
        (operand, weight), (rows, columns, transposed) = args, value.attr
        last = len(weight.shape) - 1
        block = weight.slice(last - 1, rows.start, rows.stop)
        block = block.slice(last, columns.start, columns.stop)
        block = block if transposed else block.swapped()
        terms = split(operand, last, 1, operand.shape[-1]) * split(
            block, last - 1, 1, value.shape[-1]
        )
        return terms.sum([last + 1]).reshape(value.shape)

    return loop.rewritten({}, as_sum)


def without_repeats(tensor: Tensor) -> Tensor:
    """Return a tensor with one entry along each axis where all are the same, bit for bit."""
    for axis in range(tensor.dim()):
        first = tensor.narrow(axis, 0, 1)
        if tensor.equal(first.expand_as(tensor)) and tensor.signbit().eq(first.signbit()).all():
            tensor = first
    return tensor


def _repeats(value: Value) -> bool:
    """Whether it is a move that would take more memory than what it moves."""
    while value.op in MOVES and value.op not in _REPEATING:
        value = value.args[0]
    return value.op in _REPEATING


@verified
def folded(
    loop: Loop, tensors: Mapping[Value, Tensor], numbers: Mapping[int, float]
) -> tuple[Loop, dict[Value, Tensor]]:
    """Return the loop with a new weight for each value that no frame changes, and those weights."""
    values = loop.values()
    varying = dependents(values, (own for own in values if own.op in ("carry", "input")))
    given = {leaf: x for leaf, x in tensors.items() if leaf.op == "weight"}
    known = outside_values(loop.roots, given, numbers, 1, torch.device("cpu"))
    weights: dict[Value, Tensor] = {}

    def replacement(value: Value) -> Value:
        if value.op in ("constant", "index"):
            return value
        if _repeats(value):
            return value.with_args([replacement(value.args[0])])
        evaluate([value], known, 1)
        tensor = without_repeats(known[value][0])
        if tensor.numel() == 1:
            return constant(tensor.item(), value.dtype).broadcast(value.shape)
        leaf = make("weight", (), tuple(tensor.shape), value.dtype, len(weights))
        weights[leaf] = tensor.contiguous()
        return leaf.broadcast(value.shape)

    read = [*(arg for value in values if value in varying for arg in value.args), *loop.roots]
    new = {value: replacement(value) for value in dict.fromkeys(read) if value not in varying}
    return loop.rewritten(new), weights
