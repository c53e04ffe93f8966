"""Gives the sums that are built up in memory at least 32 bits."""

import torch

from torchnerv.compiler.ir.values import Loop, Value, make


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which numbers of this one are added up."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def _widened(value: Value) -> Value:
    if value.op == "cast" and value.args[0].dtype == wide(value.dtype):
        return value.args[0]
    if value.op in ("add", "reshape") and value.dtype != wide(value.dtype):
        return make(value.op, [*map(_widened, value.args)], value.shape, wide(value.dtype))
    return value.cast(wide(value.dtype))


def with_wide_sums(loop: Loop) -> Loop:
    """Return the loop in which each `scatter`, and each gradient that is a sum, is that wide."""

    def scatter(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op != "scatter":
            return None
        own = args[0].cast(dtype := wide(value.dtype)), args[1]
        return make("scatter", own, value.shape, dtype, value.attr).cast(value.dtype)

    loop, results = loop.rewritten({}, scatter), {}
    for target, value in loop.results.items():
        if target.op in ("row_grad", "weight_grad"):
            value = _widened(value)
            target = make(target.op, (), target.shape, value.dtype, target.attr)
        results[target] = value
    return loop._replace(results=results)
