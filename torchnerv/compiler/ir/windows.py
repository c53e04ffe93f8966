"""Sliding windows, of which convolutions and pooling are made, and their transpose.

Only `windows` is an operation of the lowered form. It is a move, so it costs no memory: a backend
sees no more of it than the strides of some loads.
"""

from typing import NamedTuple

from torchnerv.compiler.ir.values import Value, concat, constant, make, resized


class Sliding(NamedTuple):
    """Tap k of window i is the element `k * dilation + i * stride` along the `axis`."""

    axis: int
    dilation: int
    stride: int

    def span(self, taps: int, count: int) -> int:
        """Return how many elements lie from the first tap of `count` windows to the last."""
        return (taps - 1) * self.dilation + (count - 1) * self.stride + 1


def split(x: Value, axis: int, *sizes: int) -> Value:
    """Put axes of these sizes in the place of one."""
    return x.reshape((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def merged(x: Value, axis: int) -> Value:
    """Make one axis of this one and the next."""
    return x.reshape((*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def exchanged(x: Value, axis: int) -> Value:
    """Swap this axis and the next."""
    return x.transpose([*range(axis), axis + 1, axis, *range(axis + 2, len(x.shape))])


def padded(x: Value, axis: int, before: int, size: int, fill: float = 0) -> Value:
    """Return `size` elements along an axis, among which those of `x` begin at `before`.

    What does not fit is cut off.
    """
    start, stop = (min(max(end, 0), size) for end in (before, before + x.shape[axis]))
    left, right = (
        constant(fill, x.dtype).broadcast(resized(x.shape, axis, n)) for n in (start, size - stop)
    )
    kept = [x.slice(axis, start - before, stop - before)] if start < stop else []
    return concat([left, *kept, right], axis)


def windows(x: Value, sliding: Sliding, taps: int, count: int) -> Value:
    """Return `count` windows of so many `taps`. The axis becomes two: of taps, then of windows."""
    axis = sliding.axis
    if sliding.span(taps, count) == taps * count == x.shape[axis] and 1 in (taps, count):
        return split(x, axis, taps, count)
    shape = (*x.shape[:axis], taps, count, *x.shape[axis + 1 :])
    return make("windows", (x,), shape, x.dtype, sliding)


def _skewed_sum(x: Value, axis: int, shift: int) -> Value:
    """Sum along an axis, after moving its k-th entry on by `k * shift` along the next axis."""
    rows, count = x.shape[axis : axis + 2]
    size = count + (rows - 1) * shift
    if rows > 1:  # each row starts later when it is read as shorter than it was written
        flat = merged(padded(x, axis + 1, 0, size + shift), axis)
        x = windows(flat, Sliding(axis, size, 1), rows, size).sum([axis])
    return merged(x, axis)


def overlap_add(x: Value, sliding: Sliding, size: int) -> Value:
    """Return the transpose of `windows`: for `size` elements, the sum of the taps that lie there.

    It reads each tap where it is needed, so no two lanes or threads ever add to the same memory.
    """
    (axis, dilation, stride), (taps, count) = sliding, x.shape[sliding.axis : sliding.axis + 2]
    if stride == 1 or (count == 1 and dilation == 1):
        return padded(_skewed_sum(x, axis, dilation), axis, 0, size)
    if dilation > 1:
        taps = (taps - 1) * dilation + 1
        x = merged(padded(split(x, axis, x.shape[axis], 1), axis + 1, 0, dilation), axis)
    # Taps that are a stride apart meet the same elements, and no others do.
    turns = -(-taps // stride)
    phases = exchanged(split(padded(x, axis, 0, turns * stride), axis, turns, stride), axis)
    return padded(merged(exchanged(_skewed_sum(phases, axis + 1, 1), axis), axis), axis, 0, size)
