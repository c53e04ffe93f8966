"""Gives the sums that are built up in memory at least 32 bits."""

from torchnerv.compiler.ir.loop import SUMS, Loop
from torchnerv.compiler.ir.values import Value, make, wide
from torchnerv.compiler.ir.verifier import verified


def wide_leaf(gradient: Value) -> Value:
    """Return the leaf in which `with_wide_sums` builds up a gradient."""
    return make(gradient.op, (), gradient.shape, wide(gradient.dtype), gradient.attr)


def _widened(value: Value) -> Value:
    if value.op == "cast" and value.args[0].dtype == wide(value.dtype):
        return value.args[0]
    if value.op in ("add", "reshape") and value.dtype != wide(value.dtype):
        return make(value.op, [*map(_widened, value.args)], value.shape, wide(value.dtype))
    return value.cast(wide(value.dtype))


@verified
def with_wide_sums(loop: Loop) -> Loop:
    """Return the loop in which each `scatter`, and each gradient that is a sum, is that wide."""

    def scatter(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op != "scatter":
            return None
        own = args[0].cast(dtype := wide(value.dtype)), args[1]
        return make("scatter", own, value.shape, dtype, value.attr).cast(value.dtype)

    loop, results = loop.rewritten({}, scatter), {}
    for target, value in loop.results.items():
        if target.op in SUMS:
            target, value = wide_leaf(target), _widened(value)
        results[target] = value
    return loop._replace(results=results)
