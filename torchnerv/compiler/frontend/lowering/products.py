"""Matrix products. One with a weight is a `matmul`, and any other is a sum of products."""

import math

from torchnerv.compiler.frontend.lowering.leaves import Leaves
from torchnerv.compiler.frontend.lowering.rows import Rows, aligned
from torchnerv.compiler.ir.values import Block, Value, matmul


def _source(value: Value) -> Value:
    return value.args[0] if value.op == "reshape" else value


def _matrix(value: Value, leaves: Leaves) -> tuple[Value, Block] | None:
    """Return the weight that a value is, with its last two axes swapped or not."""
    core, shape = _source(value), value.shape
    swap = (*range(len(core.shape) - 2), len(core.shape) - 1, len(core.shape) - 2)
    if transposed := (core.op, core.attr, core.shape[-2:]) == ("transpose", swap, shape[-2:]):
        core, shape = _source(core.args[0]), (*shape[:-2], shape[-1], shape[-2])
    if core.op != "weight" or not core.dtype.is_floating_point:
        return None
    return leaves.reshaped(core, shape), Block(range(shape[-2]), range(shape[-1]), transposed)


def _with_weight(x: Rows, weight: Rows) -> Rows | None:
    if weight.batch or not x.value.batched or (x.batch and x.batch.axis == x.rank - 1):
        return None
    operand, right = x.value, weight.value
    if x.rank == 3 and (first := right.slice(0, 0, 1)).broadcast(right.shape) is right:
        operand = operand.reshape((math.prod(operand.shape[:2]), operand.shape[2]))
        right = first.reshape(right.shape[1:])  # all heads share it
    elif x.rank == 3 and x.batch and x.batch.axis == 0:
        return None
    if (matrix := _matrix(right, x.leaves)) is None:
        return None
    return x.like(matmul(operand, *matrix).reshape((*x.value.shape[:-1], right.shape[-1])))


def product(a: Rows, b: Rows, with_weights: bool = True) -> Rows:
    """Return `a @ b`, for two matrices or two stacks of them. Unless `with_weights`, any rank."""
    if with_weights and (result := _with_weight(a, b)):
        return result
    if with_weights and (result := _with_weight(b.swapped(), a.swapped())):
        return result.swapped()
    (left, right), batch = aligned([a.unsqueeze(-1), b.unsqueeze(-3)])
    terms = Rows(left * right, batch, a.leaves)
    return terms.sum(-2).without([terms.rank - 2])
