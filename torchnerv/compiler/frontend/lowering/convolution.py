"""The table's entry for convolutions, along any number of axes.

A convolution is a sum of products of a filter with `windows`, and so is each of its gradients. The
windows are a view, which is never stored for the backward pass.

An image here has the axes `[images, groups, channels, *pixels]`, and a filter has
`[1, groups, outputs, channels, *taps]`.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torchnerv.compiler.frontend.lowering.products import product
from torchnerv.compiler.frontend.lowering.rows import Rows, aligned
from torchnerv.compiler.frontend.lowering.site import Entry, Site
from torchnerv.compiler.ir.values import Shape, Value, custom
from torchnerv.compiler.ir.windows import (
    Sliding,
    exchanged,
    merged,
    overlap_add,
    padded,
    split,
    windows,
)

_PIXELS = 3  # the first axis of pixels in an image
_LANES, _MOST_IDLE = 16, 0.15  # the elements of a wide vector, and the share that may go unused
_FEW_PIXELS, _SOME_PIXELS = 8, 128  # up to which vectors may go along the output's channels instead
_FEW_CHANNELS = 4  # fewer leave a tile of registers waiting for its loads


class Axis(NamedTuple):
    """How the `taps` slide over `size` pixels and their `padding`, for so many `results`."""

    size: int
    taps: int
    results: int
    stride: int
    padding: int
    dilation: int

    @classmethod
    def of(
        cls, size: int, taps: int, stride: int, padding: int, dilation: int, ceil: bool = False
    ) -> "Axis":
        """Return the axis with all windows that fit, and with `ceil` one that starts to."""
        room = size + 2 * padding - dilation * (taps - 1) - 1
        count = (room + ceil * (stride - 1)) // stride + 1
        if ceil and (count - 1) * stride >= size + padding:
            count -= 1
        return cls(size, taps, count, stride, padding, dilation)

    @property
    def span(self) -> int:
        """The pixels that the windows cover, with those of the padding."""
        return self.sliding(0).span(self.taps, self.results)

    def sliding(self, axis: int) -> Sliding:
        return Sliding(axis, self.dilation, self.stride)

    def mirrored(self) -> "Axis":
        """Return the axis along which the flipped filter gives the transpose, at a stride of 1."""
        padding = self.dilation * (self.taps - 1) - self.padding
        return self._replace(size=self.results, results=self.size, padding=padding)


def for_each_axis(option: Sequence[int], axes: int) -> Sequence[int]:
    """Return an option that torch takes as one number for all axes, or as one for each."""
    return tuple(option) * axes if len(option) == 1 else option


def with_padding(x: Value, axes: Sequence[Axis], fill: float = 0) -> Value:
    """Return `x` with all that the windows cover along its last axes."""
    for at, axis in reversed([*enumerate(axes, len(x.shape) - len(axes))]):
        x = padded(x, at, axis.padding, max(axis.span, axis.padding + axis.size), fill)
    return x


def taps_first(x: Value, count: int) -> Value:
    """Given that the last axes are so many pairs of taps and windows, put all the taps first."""
    first, rank = len(x.shape) - 2 * count, len(x.shape)
    return x.transpose([*range(first), *range(first, rank, 2), *range(first + 1, rank, 2)])


def all_windows(x: Value, axes: Sequence[Axis]) -> Value:
    """Return `[..., *taps, *counts]` for the last axes of `x`, which has its padding."""
    for at, axis in reversed([*enumerate(axes, len(x.shape) - len(axes))]):
        x = windows(x, axis.sliding(at), axis.taps, axis.results)
    return taps_first(x, len(axes))


def _in_one_line(x: Value, axes: Sequence[Axis]) -> Value:
    """Return `[..., *taps, count]` likewise, with the windows of all axes along one.

    That takes a copy of `x` for each tap of the last axis, in which the lines follow without gaps.
    """
    *others, last = axes
    x = windows(x, last.sliding(len(x.shape) - 1), last.taps, last.results)
    for done, axis in enumerate(reversed(others), 1):
        at, line = len(x.shape) - 2 - done, x.shape[-1]
        x = x.transpose([*range(at), *range(at + 1, at + 1 + done), at, at + 1 + done])
        at += done
        if axis.stride == 1:
            along = Sliding(at, axis.dilation * line, 1)
            x = windows(merged(x, at), along, axis.taps, axis.results * line)
        else:
            x = merged(windows(x, axis.sliding(at), axis.taps, axis.results), at + 1)
        x = x.transpose([*range(at - done), at, *range(at - done, at), at + 1])
    return x


def _patches(image: Value, axes: Sequence[Axis], may_copy: bool = True) -> Value:
    """Return the windows as `[images, groups, 1, channels, *taps, ...]`, in a form for vectors."""
    image, line = with_padding(image, axes), axes[-1].results
    fills_vectors = axes[-1].stride == 1 and -line % _LANES <= _MOST_IDLE * line
    patches = (_in_one_line if may_copy and not fills_vectors else all_windows)(image, axes)
    return split(patches, 2, 1, patches.shape[2])


def _trailing(x: Value, rank: int) -> Value:
    return x.reshape(x.shape + (1,) * (rank - len(x.shape)))


def _convolved(image: Value, weight: Value, axes: Sequence[Axis], may_copy: bool = True) -> Value:
    patches = _patches(image, axes, may_copy)
    terms = patches * _trailing(weight, len(patches.shape))
    total = terms.sum(range(3, len(weight.shape)))
    return total.reshape((*total.shape[:3], *(axis.results for axis in axes)))


def _transposed(result: Value, weight: Value, axes: Sequence[Axis]) -> Value:
    """Return the gradient of `_convolved`'s image, given that of its result."""
    if all(axis.stride == 1 for axis in axes):
        for at in range(4, len(weight.shape)):
            weight = weight.flip(at)
        return _convolved(result, exchanged(weight, 2), [axis.mirrored() for axis in axes])
    counts, rank = result.shape[_PIXELS:], len(weight.shape) + 1
    lines = result.reshape((*result.shape[:_PIXELS], *[1] * (len(axes) + 1), math.prod(counts)))
    taps = (lines * _trailing(weight, rank)).sum([2])
    image = taps.reshape((*taps.shape[:2], *taps.shape[3:-1], *counts))
    pairs = (_PIXELS + k + later for k in range(len(axes)) for later in (0, len(axes)))
    image = image.transpose([*range(_PIXELS), *pairs])
    for at, axis in enumerate(axes, _PIXELS):
        image = overlap_add(image, axis.sliding(at), max(axis.span, axis.padding + axis.size))
        image = image.slice(at, axis.padding, axis.padding + axis.size)
    return image


def _of_weight(image: Value, result: Value, axes: Sequence[Axis], shape: Shape) -> Value:
    """Return the gradient of `_convolved`'s weight, which has that `shape`."""
    patches = _patches(image, axes)
    pixels = patches.shape[len(shape) :]
    terms = patches * result.reshape((*result.shape[:_PIXELS], *[1] * (len(axes) + 1), *pixels))
    return terms.sum_to(shape + (1,) * len(pixels)).reshape(shape)


def _pieces(image: Value) -> list[tuple[int, Value]]:
    """Return the images that were joined to give this one, each with its first channel.

    Each then has a gradient of its own, which is not computed for one that needs none.
    """
    source = image.args[0] if image.op == "reshape" else image
    is_joined = (source.op, source.attr) == ("concat", 1) and source.shape == merged(image, 1).shape
    if is_joined and image.shape[1] == 1 and all(x.shape[1] >= _FEW_CHANNELS for x in source.args):
        return list(source.pieces())
    return [(0, image)]


def _forwards(image: Value, weight: Value, axes: Sequence[Axis]) -> Value:
    pieces = _pieces(image)

    def rule(g: Value, _: Value) -> list[Value]:
        cuts = pairwise([*(start for start, _ in pieces), image.shape[2]])
        parts = (_transposed(g, weight.slice(3, *cut), axes) for cut in cuts)
        of_pieces = (own.reshape(x.shape) for own, (_, x) in zip(parts, pieces, strict=True))
        return [*of_pieces, _of_weight(image, g, axes, weight.shape)]

    return custom(_convolved(image, weight, axes), [*(x for _, x in pieces), weight], rule)


def _backwards(image: Value, weight: Value, axes: Sequence[Axis]) -> Value:
    def rule(g: Value, _: Value) -> list[Value]:
        return [_convolved(g, weight, axes), _of_weight(g, image, axes, weight.shape)]

    return custom(_transposed(image, weight, axes), [image, weight], rule)


def _as_a_product(x: Rows, weight: Rows, axes: Sequence[Axis]) -> Rows:
    """Lower a convolution of one group as a matrix product, with a row for each window.

    That suits few pixels and many channels, since all rows of the batch then share each weight.
    """
    x.own_axes(range(1, x.rank))
    patches, n = all_windows(with_padding(x.value, axes), axes), len(axes)
    patches = patches.transpose([0, *range(2 + n, 2 + 2 * n), *range(1, 2 + n)])
    matrix = weight.reshape([weight.shape[0], -1]).swapped()
    result = product(x.like(patches).reshape([-1, matrix.shape[0]]), matrix)
    result = result.reshape([x.shape[0], *(axis.results for axis in axes), -1])
    return result.permute([0, n + 1, *range(1, n + 1)])


def _in_groups(x: Rows, weight: Rows, axes: Sequence[Axis], groups: int, transposed: bool) -> Rows:
    images, _, *pixels = x.shape
    parts = [
        x.reshape([images, groups, 1, -1, *pixels]),
        weight.reshape([1, groups, -1, *weight.shape[1:]]),
    ]
    for part in parts:
        part.own_axes(range(2 if transposed else 3, part.rank))
    (image, filters), batch = aligned(parts)
    if x.leaves.is_standalone and not transposed:
        result = _convolved(merged(image, 2), filters, axes, may_copy=False)
    else:
        result = (_backwards if transposed else _forwards)(merged(image, 2), filters, axes)
    return Rows(result, batch, x.leaves).reshape([images, -1, *result.shape[_PIXELS:]])


def _convolution(
    site: Site,
    x: Rows,
    weight: Rows,
    bias: Rows | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Rows:
    options = (
        for_each_axis(own, x.rank - 2) for own in (stride, padding, dilation, output_padding)
    )
    axes = []
    for size, taps, s, p, d, extra in zip(x.shape[2:], weight.shape[2:], *options, strict=True):
        if transposed:
            grown = Sliding(0, d, s).span(taps, size) - 2 * p + extra
            axes.append(Axis(grown, taps, size, s, p, d))
        else:
            axes.append(Axis.of(size, taps, s, p, d))
    pixels = math.prod(axis.results for axis in axes)
    is_small = pixels <= min(max(_FEW_PIXELS, weight.shape[0]), _SOME_PIXELS)
    if (
        is_small
        and groups == 1
        and not (transposed or weight.value.batched or x.leaves.is_standalone)
    ):
        result = _as_a_product(x, weight, axes)
    else:
        result = _in_groups(x, weight, axes, groups, transposed)
    return site.map(Value.__add__, result, bias.reshape([-1, *[1] * len(axes)])) if bias else result


ENTRIES: dict[str, Entry] = {"convolution": _convolution}
