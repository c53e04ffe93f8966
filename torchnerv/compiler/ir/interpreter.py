"""Runs the lowered form in torch operations, which autograd can differentiate any number of times.

Each tensor here has an axis of rows in front of its value's shape, of size 1 if all rows are alike.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.ir.loop import Extent, Loop
from torchnerv.compiler.ir.primitives import PRIMITIVES
from torchnerv.compiler.ir.values import Gradient, Value, ancestors
from torchnerv.utils.masks import real_steps, where, with_real_padding
from torchnerv.utils.transfer import to_device

_MANY_TERMS = 2**16  # of a sum of products, such as a convolution, which are then not all formed


class _Custom(torch.autograd.Function):
    """Gives a result the gradients that a `Gradient` prescribes."""

    @staticmethod
    def forward(ctx: Any, rule: Gradient, result: Tensor, *others: Tensor) -> Tensor:
        ctx.rule, result = rule, result.clone()
        ctx.save_for_backward(result, *others[len(rule.formulas) :])
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        rule: Gradient = ctx.rule
        leaves = rule.cotangent, rule.result, *rule.captured
        known = dict(zip(leaves, (cotangent, *ctx.saved_tensors), strict=True))
        evaluate(rule.formulas, known, len(cotangent))
        gradients = (
            known[formula].expand(len(cotangent), *formula.shape) for formula in rule.formulas
        )
        return None, None, *gradients, *[None] * len(rule.captured)


def _matmul(value: Value, x: Tensor, weight: Tensor) -> Tensor:
    rows, columns, transposed = value.attr
    block = weight[0, ..., rows.start : rows.stop, columns.start : columns.stop]
    return x @ (block.mT if transposed else block)


def _windows(value: Value, x: Tensor) -> Tensor:
    axis, dilation, stride = value.attr
    taps, count = value.shape[axis : axis + 2]
    whole = x.unfold(axis + 1, (taps - 1) * dilation + 1, stride).narrow(axis + 1, 0, count)
    return whole[..., ::dilation].movedim(-1, axis + 1)


def _contracted(value: Value) -> list[Value]:
    """Return the two factors of a sum of products, if its terms would take far more memory."""
    if value.op != "sum" or (terms := value.args[0]).op != "mul" or terms.size < _MANY_TERMS:
        return []
    factors = [x.args[0] for x in terms.args if x.op == "broadcast" and x.args[0].shape]
    return factors if len(factors) == 2 and value.dtype in (torch.float32, torch.float64) else []


def _contraction(value: Value, a: Tensor, b: Tensor) -> Tensor:
    axes = list(range(a.dim()))
    kept = [axis for axis in axes if axis - 1 not in value.attr]
    return torch.einsum(a, axes, b, axes, kept).reshape(-1, *value.shape)


def _aligned(value: Value, x: Tensor) -> Tensor:
    """Give a scalar of each row the rank of `value`."""
    return x.reshape(len(x), *[1] * len(value.shape)) if x.dim() == 1 else x


def _shifted(axes: Sequence[int]) -> list[int]:
    return [axis + 1 for axis in axes]


_RULES: dict[str, Callable[..., Tensor]] = {
    "reshape": lambda v, x: x.reshape(len(x), *v.shape),
    "transpose": lambda v, x: x.permute(0, *_shifted(v.attr)),
    "broadcast": lambda v, x: _aligned(v, x).expand(len(x), *v.shape),
    "slice": lambda v, x: x.narrow(v.attr[0] + 1, v.attr[1], v.shape[v.attr[0]]),
    "flip": lambda v, x: x.flip(v.attr + 1),
    "windows": _windows,
    "concat": lambda v, *parts: torch.cat(parts, v.attr + 1),
    "sum": lambda v, x: x.sum(_shifted(v.attr), keepdim=True, dtype=v.dtype),
    "max": lambda v, x: x.amax(_shifted(v.attr), keepdim=True),
    "gather": lambda v, x, at: torch.take_along_dim(x, at, v.attr + 1),
    "scatter": lambda v, x, at: x.new_zeros(len(x), *v.shape).scatter_add(v.attr + 1, at, x),
    "argsort": lambda v, x: v.attr.positions(x, v.shape[v.attr.axis], leading=1),
    "matmul": _matmul,
    "cast": lambda v, x: x.to(v.dtype),
    "detach": lambda v, x: x.detach(),
    "custom": lambda v, result, *others: _Custom.apply(v.attr, result.detach(), *others),
}


def _scalar(number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor of one number. Unlike `torch.tensor`, this does not wait for a GPU."""
    exact = torch.tensor(number, dtype=dtype, device="cpu").item()
    return torch.full([1], exact, dtype=dtype, device=device)


def evaluate(values: Iterable[Value], known: dict[Value, Tensor], batch: int) -> None:
    """Add the tensors of these values, and of all that they are made of, to `known`."""
    device = next((x.device for x in known.values()), torch.device("cpu"))
    for value in ancestors(values, lambda own: own in known or bool(_contracted(own))):
        if value not in known and (factors := _contracted(value)):
            evaluate(factors, known, batch)
            known[value] = _contraction(value, *(known[x] for x in factors))
        elif value.op == "constant" and value not in known:
            known[value] = _scalar(value.attr, value.dtype, device)
        elif value.op == "index" and value not in known:
            known[value] = torch.arange(value.size, device=device).view(1, *value.shape)
        if value in known:
            continue
        args = [known[arg] for arg in value.args]
        if value.op in ("concat", "custom", "scatter"):
            args = [arg.expand(batch, *arg.shape[1:]) for arg in args]
        if value.op in _RULES:
            known[value] = _RULES[value.op](value, *args)
        else:
            known[value] = PRIMITIVES[value.op].function(*(_aligned(value, arg) for arg in args))


def outside_values(
    values: Iterable[Value],
    tensors: Mapping[Value, Tensor],
    numbers: Mapping[int, float],
    batch: int,
    device: torch.device,
) -> dict[Value, Tensor]:
    """Return what `evaluate` must know of some leaves' tensors, and of the numbers in `values`."""
    known = {
        leaf: x.reshape(batch if leaf.batched else 1, *leaf.shape) for leaf, x in tensors.items()
    }
    for leaf in ancestors(values):
        if leaf.op in ("number", "constant"):
            number = numbers[leaf.attr] if leaf.op == "number" else leaf.attr
            known[leaf] = _scalar(number, leaf.dtype, device)
    return known


def interpret(
    loop: Loop, extent: Extent, tensors: Mapping[Value, Tensor], numbers: Mapping[int, float]
) -> list[Tensor]:
    """Return a forward loop's last carries and its outputs, given the tensor of each leaf."""
    batch, inputs = extent.batch, [leaf for leaf in tensors if leaf.op == "input"]
    constant = {leaf: x for leaf, x in tensors.items() if leaf.op in ("weight", "row")}
    device = next((x.device for x in tensors.values()), torch.device("cpu"))
    outside = outside_values(loop.roots, constant, numbers, batch, device)
    carry = [tensors[leaf].reshape(batch, *leaf.shape) for leaf in loop.carries]
    xs, real = [tensors[leaf] for leaf in inputs], None
    if extent.lengths is not None:
        lengths = to_device(extent.length_tensor(), device)
        real = real_steps(lengths, extent.steps)
        xs = [with_real_padding(x, real, x[0], lengths) for x in xs]
    frames, outputs = [x.unbind() for x in xs], list[list[Tensor]]()
    for time in reversed(range(extent.steps)) if extent.reverse else range(extent.steps):
        given = zip((*loop.carries, *inputs), (*carry, *(x[time] for x in frames)), strict=True)
        known = outside | {leaf: tensor.reshape(batch, *leaf.shape) for leaf, tensor in given}
        evaluate(loop.roots, known, batch)
        results = [known[value].expand(batch, *value.shape) for value in loop.roots]
        if real is not None:  # a row that has ended keeps its carry, and gives zeros
            idle = [*carry, *(y.new_zeros(()) for y in results[len(carry) :])]
            results = [where(real[time], *pair) for pair in zip(results, idle, strict=True)]
        carry = results[: len(carry)]
        outputs.append(results[len(carry) :])
    columns = zip(*(outputs[::-1] if extent.reverse else outputs), strict=True)
    return [*carry, *map(torch.stack, columns)]
