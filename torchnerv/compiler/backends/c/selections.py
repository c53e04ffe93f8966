"""Moves the picking of a few entries of a long past ahead of the work on them.

A step may stack, pad or normalise its whole past, and then read three taps of it. As it is written,
that would cost a frame as much as the past is long.
"""

from collections.abc import Callable, Container
from functools import cache

from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.primitives import PRIMITIVES
from torchnerv.compiler.ir.schedule import dense_strides
from torchnerv.compiler.ir.values import REDUCTIONS, Value, make, resized
from torchnerv.compiler.ir.verifier import verified
from torchnerv.compiler.ir.windows import merged, windows

_LEAST_GAIN = 4  # the ratio of an axis to the entries that are picked from it

Pick = Callable[[Value, int], Value]
"""Returns some entries of a value along an axis."""


def _axis_in(arg: Value, value: Value, axis: int) -> int | None:
    """Return the axis of an argument from which each entry along a value's axis alone comes."""
    if value.op == "transpose":
        return value.attr[axis]
    if value.op == "reshape":
        own = value.shape[axis], dense_strides(value.shape)[axis]
        axes = [*zip(arg.shape, dense_strides(arg.shape), strict=True)]
        return axes.index(own) if own in axes else None
    if value.op == "windows":
        beyond = axis - value.attr.axis
        return None if beyond in (0, 1) else axis - (beyond > 0)
    is_alongside = value.op in (*PRIMITIVES, *REDUCTIONS, "broadcast", "slice", "concat")
    return axis if is_alongside and arg.shape[axis : axis + 1] == (value.shape[axis],) else None


@verified
def picked_first(loop: Loop, pasts: Container[tuple[Value, int]]) -> Loop:
    """Return the loop in which little work is done along the `pasts`, a carry and an axis each."""

    @cache
    def runs_along_a_past(value: Value, axis: int) -> bool:
        if (value.op, value.attr) == ("concat", axis) or (
            value.op == "slice" and value.attr[0] == axis
        ):
            return any(runs_along_a_past(arg, axis) for arg in value.args)
        axes = ((arg, _axis_in(arg, value, axis)) for arg in value.args)
        return (value, axis) in pasts or any(
            a is not None and runs_along_a_past(x, a) for x, a in axes
        )

    @cache
    def picked(value: Value, axis: int, pick: Pick, count: int) -> Value:
        axes = [_axis_in(arg, value, axis) for arg in value.args]
        if value.op == "broadcast" and axes == [None]:
            return value.args[0].broadcast(resized(value.shape, axis, count))
        if all(own is None for own in axes) or not runs_along_a_past(value, axis):
            return pick(value, axis)
        pairs = zip(value.args, axes, strict=True)
        args = [arg if own is None else picked(arg, own, pick, count) for arg, own in pairs]
        return make(value.op, args, resized(value.shape, axis, count), value.dtype, value.attr)

    def rule(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op not in ("slice", "windows"):
            return None
        (source,), (axis, start, *_) = args, value.attr
        count = value.size * source.shape[axis] // source.size
        if count * _LEAST_GAIN > source.shape[axis] or not runs_along_a_past(source, axis):
            return None

        def pick(x: Value, along: int) -> Value:
            if value.op == "slice":
                return x.slice(along, start, start + count)
            sliding = value.attr._replace(axis=along)
            return merged(windows(x, sliding, *value.shape[axis : axis + 2]), along)

        return picked(source, axis, pick, count).reshape(value.shape)

    return loop.rewritten({}, rule)
