"""The table's entries for pooling, which reduces each of an image's windows."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from torchnerv.compiler.frontend.lowering.convolution import (
    Axis,
    all_windows,
    for_each_axis,
    taps_first,
    with_padding,
)
from torchnerv.compiler.frontend.lowering.formulas import (
    NoFusedForm,
    absolute,
    minimum,
    unequal,
)
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.site import Entry, Site
from torchnerv.compiler.ir.values import (
    Value,
    apply,
    custom,
    equal,
    gather,
    index,
    resized,
    where,
)
from torchnerv.compiler.ir.windows import split

Sizes = Sequence[int]


class _Windows(NamedTuple):
    """The windows of an image, whose `taps` are `[..., *taps, *counts]`.

    Attributes:
        places: For each axis, the pixel that each tap stands for. It may lie outside the image.
        inside: For each axis, whether that pixel belongs to the image and to the window.
    """

    taps: Value
    places: list[Value]
    inside: list[Value]

    @property
    def along(self) -> range:
        """The axes of the taps."""
        rank, count = len(self.taps.shape), len(self.places)
        return range(rank - 2 * count, rank - count)

    def squeezed(self, x: Value) -> Value:
        return x.reshape([size for at, size in enumerate(x.shape) if at not in self.along])

    def sizes(self, counted: Sequence[Value]) -> Value:
        """Return how many taps each window has, given those that count along each axis."""
        pairs = zip(counted, self.along, strict=True)
        first, *others = (own.cast(self.taps.dtype).sum([at]) for own, at in pairs)
        return math.prod(others, start=first)


def _sliding(x: Rows, axes: Sequence[Axis], fill: float) -> _Windows:
    x.own_axes(range(-len(axes), 0))
    taps, places, inside = all_windows(with_padding(x.value, axes, fill), axes), [], []
    for at, axis in enumerate(axes, x.rank - len(axes)):
        tap, window = index(taps.shape, at), index(taps.shape, at + len(axes))
        places.append(tap * axis.dilation + window * axis.stride - axis.padding)
        inside.append((places[-1] >= 0) & (places[-1] < axis.size))
    return _Windows(taps, places, inside)


def _axes(
    x: Rows, rank: int, taps: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> list[Axis]:
    options = (for_each_axis(own, rank) for own in (taps, stride or taps, padding, dilation))
    return [Axis.of(*own) for own in zip(x.shape[-rank:], *options, [ceil] * rank, strict=True)]


def _adaptive(x: Rows, counts: Sizes, fill: float) -> _Windows:
    """Return so many windows along each axis, which cover it. They may differ in length."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    if not any(size % count for size, count in pairs):
        return _sliding(x, [Axis.of(n, n // count, n // count, 0, 1) for n, count in pairs], fill)
    taps, places, inside = x.value, list[Value](), list[Value]()
    for k, (at, (size, count)) in enumerate(
        zip(x.own_axes(range(-len(pairs), 0)), pairs, strict=True)
    ):
        longest = max(-(-(i + 1) * size // count) - i * size // count for i in range(count))
        shape = resized(resized((1,) * (x.rank + len(pairs)), at, longest), at + len(pairs), count)
        tap, window = index(shape, at), index(shape, at + len(pairs))
        places.append(apply("floor_divide", window * size, count) + tap)
        inside.append(places[-1] * count < (window + 1) * size)
        flat = resized((1,) * len(taps.shape), at + k, longest * count)
        taps = gather(taps, minimum(places[-1], size - 1).reshape(flat), at + k)
        taps = split(taps, at + k, longest, count)
    taps = taps_first(taps, len(pairs))
    for own in inside:
        taps = where(own, taps, fill)
    return _Windows(taps, places, inside)


def _largest(x: Rows, found: _Windows) -> tuple[Rows, Rows]:
    """Return each window's maximum and its place. As in torch, the first wins, or the last NaN."""
    taps, sizes = found.taps, x.shape[-len(found.places) :]
    is_exact = math.prod(sizes) <= 2 / torch.finfo(taps.dtype).eps
    kind = taps.dtype if is_exact else torch.float64  # floats fill a vector as the taps do
    first, *others = (
        where(inside, (place * math.prod(sizes[k + 1 :])).cast(kind), math.inf)
        for k, (place, inside) in enumerate(zip(found.places, found.inside, strict=True))
    )
    places, top = sum(others, first), taps.max(found.along)
    claims = where(unequal(taps, taps), places, where(equal(taps, top), -places, -math.inf))
    chosen = absolute(claims.max(found.along))
    top = custom(top, [taps], lambda g, _: [where(equal(places, chosen), g, 0)])
    return x.like(found.squeezed(top)), x.like(found.squeezed(chosen).cast(torch.int64))


def _max_pool(
    site: Site,
    x: Rows,
    taps: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
    *,
    rank: int,
) -> tuple[Rows, Rows]:
    axes = _axes(x, rank, taps, stride, padding, dilation, ceil_mode)
    if any(axis.dilation > axis.size and axis.padding for axis in axes):
        raise NoFusedForm  # a window may have nothing but padding
    return _largest(x, _sliding(x, axes, -math.inf))


def _average_pool(
    site: Site,
    x: Rows,
    taps: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
    *,
    rank: int,
) -> Rows:
    axes = _axes(x, rank, taps, stride, padding, (1,), ceil_mode)
    found = _sliding(x, axes, 0)
    counted, ends = found.inside, [axis.size + axis.padding for axis in axes]
    if count_include_pad:  # but not what `ceil_mode` adds beyond it
        counted = [place < end for place, end in zip(found.places, ends, strict=True)]
    are_whole = all(axis.span <= axis.size + 2 * axis.padding * count_include_pad for axis in axes)
    if divisor is None and are_whole and (count_include_pad or not any(padding)):
        divisor = math.prod(axis.taps for axis in axes)
    return x.like(found.squeezed(found.taps.sum(found.along) / (divisor or found.sizes(counted))))


def _adaptive_average(site: Site, x: Rows, counts: Sizes) -> Rows:
    found = _adaptive(x, counts, 0)
    return x.like(found.squeezed(found.taps.sum(found.along) / found.sizes(found.inside)))


def _adaptive_max(site: Site, x: Rows, counts: Sizes) -> tuple[Rows, Rows]:
    return _largest(x, _adaptive(x, counts, -math.inf))


def _on_floats(entry: Callable[..., Any]) -> Entry:
    def checked(site: Site, x: Rows, *args: Any, **kwargs: Any) -> Any:
        if not x.dtype.is_floating_point:
            raise NoFusedForm
        return entry(site, x, *args, **kwargs)

    return checked


ENTRIES: dict[str, Entry] = {
    **{f"max_pool{n}d_with_indices": _on_floats(partial(_max_pool, rank=n)) for n in (2, 3)},
    **{f"avg_pool{n}d": _on_floats(partial(_average_pool, rank=n)) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d": _on_floats(_adaptive_average) for n in (2, 3)},
    **{f"adaptive_max_pool{n}d": _on_floats(_adaptive_max) for n in (2, 3)},
}
