"""The table's entries that move or repeat an image's pixels, as padding and upsampling do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchnerv.compiler.frontend.lowering.convolution import Axis, all_windows, with_padding
from torchnerv.compiler.frontend.lowering.formulas import NoFusedForm
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.site import Entry, Site
from torchnerv.compiler.ir.values import Value, concat, equal, resized
from torchnerv.compiler.ir.windows import merged, split

Sizes = Sequence[int]


def _reflected(x: Value, axis: int, before: int, after: int) -> list[Value]:
    last = x.shape[axis] - 1
    return [
        x.slice(axis, start, start + n).flip(axis)
        for start, n in ((1, before), (last - after, after))
    ]


def _replicated(x: Value, axis: int, before: int, after: int) -> list[Value]:
    edges = (0, before), (x.shape[axis] - 1, after)
    return [x.slice(axis, at, at + 1).broadcast(resized(x.shape, axis, n)) for at, n in edges]


def _with_borders(borders: Callable[..., list[Value]]) -> Entry:
    def entry(site: Site, x: Rows, padding: Sizes) -> Rows:
        if min(padding) < 0:
            raise NoFusedForm
        axes, value = x.own_axes(range(-len(padding) // 2, 0)), x.value
        for axis, before, after in zip(axes[::-1], padding[::2], padding[1::2], strict=True):
            left, right = borders(value, axis, before, after)
            value = concat([left, value, right], axis)
        return x.like(value)

    return entry


def _nearest(site: Site, x: Rows, sizes: Sizes, *scales: Any) -> Rows:
    """Lower upsampling by whole factors, which repeats each pixel."""
    value, axes = x.value, x.own_axes(range(-len(sizes), 0))
    for k, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
        factor, rest = divmod(size, x.shape[axis])
        if rest or not _divides_exactly(factor, size):
            raise NoFusedForm
        if k < len(scales) and scales[k] is not None:  # torch goes by it, and not by the size
            site.leaves.require(equal(site.leaves.number(scales[k], torch.float64), factor))
        value = split(value, axis, x.shape[axis], 1)
        value = merged(value.broadcast(resized(value.shape, axis + 1, factor)), axis)
    return x.like(value)


def _divides_exactly(factor: int, size: int) -> bool:
    """Whether torch finds the source of each pixel, which it does by a product in float32."""
    pixels = torch.arange(size, device="cpu")
    return torch.equal((pixels.float() * (1 / factor)).long(), pixels // factor)


def _columns(_: Site, x: Rows, taps: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Rows:
    """Lower `F.unfold`, which gives a column of channels and taps for each window."""
    x.own_axes([-3, -2, -1])
    axes = [
        Axis.of(*own) for own in zip(x.shape[-2:], taps, stride, padding, dilation, strict=True)
    ]
    patches = x.like(all_windows(with_padding(x.value, axes), axes))
    return patches.reshape([*x.shape[:-3], -1, math.prod(axis.results for axis in axes)])


def _pixel_shuffle(_: Site, x: Rows, factor: int) -> Rows:
    *others, _channels, height, width = x.shape
    blocks = x.reshape([*others, -1, factor, factor, height, width])
    order = [*range(len(others)), *(len(others) + k for k in (0, 3, 1, 4, 2))]
    return blocks.permute(order).reshape([*others, -1, height * factor, width * factor])


ENTRIES: dict[str, Entry] = {
    "im2col": _columns,
    "pixel_shuffle": _pixel_shuffle,
    **{f"reflection_pad{n}d": _with_borders(_reflected) for n in (1, 2, 3)},
    **{f"replication_pad{n}d": _with_borders(_replicated) for n in (1, 2, 3)},
    **{f"upsample_nearest{n}d": _nearest for n in (1, 2, 3)},
}
