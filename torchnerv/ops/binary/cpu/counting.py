"""Convolution of signs with signs, by counting those that differ.

    counts[pixel, filter] = popcount(the signs of the pixel's window ^ the filter's bits)
    sums[pixel, filter] = terms[pixel] - 2 * counts[pixel, filter]
    output[pixel, filter] = sums[pixel, filter] * scale[filter] + bias[filter]

`terms` is the number of values in a window, without its padding. A thread takes a band of pixels at
a time, and packs the signs that it sees. The lanes of a vector are filters. A few vectors of them
are copied into a *panel*, in which each tap starts a new word, and the whole band then passes that
panel in tiles whose totals stay in registers.
"""

from itertools import product
from typing import NamedTuple

import torch

from torchnerv.compiler.backends.cpu.primitives.scalars import (
    I32,
    Int,
    Variable,
    builder,
    loop,
    prefetch,
    smaller,
    when,
)
from torchnerv.compiler.backends.cpu.primitives.target import Processor
from torchnerv.compiler.backends.cpu.primitives.vectors import (
    Vector,
    constant,
    intrinsic,
    load,
    splat,
    transposed,
)
from torchnerv.compiler.backends.cpu.primitives.views import View
from torchnerv.ops.binary.cpu import counters, signs
from torchnerv.ops.binary.cpu.job import Array, Job, Kernel, Piece, Sizes, divide_up
from torchnerv.ops.binary.reference import WORD

_TILE_PIXELS = 4
RUN = 48
"""The pixels whose counts are written out together. Any tile's and any vector's divide it."""


def _in_each_lane(number: Int) -> Vector:
    return splat(builder().trunc(number.value, I32), torch.int32)


class Tiling(NamedTuple):
    """What a kernel is compiled for.

    Attributes:
        pixels: Of a tile.
        vectors: In a row of the panel.
        lanes: The words in a vector.
        planar: Whether the input and the output have a plane for each channel, or channels last.
    """

    counter: counters.Counter
    pixels: int
    vectors: int
    lanes: int
    planar: bool

    @property
    def filters(self) -> int:
        """Those of a panel."""
        return self.vectors * self.counter.spread * self.lanes

    def kernel(self) -> Kernel:
        name = f"counting {type(self.counter).__name__} {self[1:]}"
        return Kernel(name, self._scratch, self._convolve)

    def _scratch(self, sizes: Sizes, dtype: torch.dtype) -> list[Array]:
        words = divide_up(sizes.channels, WORD)
        steps = sizes.down.kernel * sizes.across.kernel * words
        return [
            (torch.int64, (sizes.band_inputs, words)),
            (torch.int64, (sizes.piece_pixels + self.pixels,)),
            (torch.int32, (sizes.piece_pixels + self.lanes,)),
            (torch.int64, (steps,)),
            (torch.int32, (steps, self.counter.rows, self.vectors, self.lanes)),
            (torch.int32, (RUN + self.lanes, self.filters)),
            counters.TABLES,
        ]

    def _convolve(self, job: Job, piece: Piece, *scratch: View) -> None:
        codes, corners, terms, offsets, panel, counts, tables = scratch
        pixels, filters = piece.output.shape
        self.counter.prepare(tables)
        signs.take_signs(job, piece, codes, self.counter.code, self.planar, spare=counts[0])
        signs.find_windows(job, piece, codes, corners, terms)
        _find_offsets(offsets, codes, job.sizes)
        for f in loop(0, filters, self.filters):
            self._fill(panel, piece.words[:, f:], job.sizes.channels)
            for p in loop(0, pixels, RUN):
                run = piece.part(slice(p, p + RUN), slice(f, f + self.filters))
                counts[: run.output.shape[0] + self.pixels].clear()
                for tile in loop(0, run.output.shape[0], self.pixels):
                    self._count(counts[tile:], corners[p + tile :], offsets, panel, tables)
                if self.planar:
                    _write_planes(job, run, counts, terms[p:])
                else:
                    _write_pixels(run, counts, terms[p:])

    def _fill(self, panel: View, words: View, channels: Int) -> None:
        """Copy the first filters' words, shifted so that each tap's channels start a word."""
        counter, each = self.counter, divide_up(channels, WORD)
        for tap in loop(panel.shape[0] // each):
            first, shift = divmod(tap * channels, WORD)
            for word in loop(each):
                low, high = (words[smaller(first + word + k, words.shape[0] - 1)] for k in (0, 1))
                mask = _in_each_lane((Int(1) << smaller(channels - word * WORD, WORD)) - 1)
                for v in loop(self.vectors):
                    starts = ((v * counter.spread + k) * self.lanes for k in range(counter.spread))
                    pairs = [(high.load_within(f), low.load_within(f)) for f in starts]
                    own = [intrinsic("fshr", *pair, _in_each_lane(shift)) & mask for pair in pairs]
                    for row, x in enumerate(counter.arranged(own)):
                        panel[tap * each + word, row, v].store(0, x)

    def _count(self, counts: View, corners: View, offsets: View, panel: View, tables: View) -> None:
        """Add the differences of a tile of pixels from the panel's filters to `counts`."""
        counter, steps = self.counter, offsets.shape[0]
        starts = [corners[p].item() for p in range(self.pixels)]
        cells = [*product(range(self.pixels), range(self.vectors))]
        for first in loop(0, steps, counter.most_words):
            totals = {cell: Variable(constant(0, counter.dtype)) for cell in cells}
            for step in loop(first, smaller(first + counter.most_words, steps)):
                offset = offsets[step].item()
                for row in range(counter.rows):
                    weights = [panel[step, row, v].load() for v in range(self.vectors)]
                    for p, start in enumerate(starts):
                        for v, x in enumerate(counter.count(start + offset, row, weights, tables)):
                            totals[p, v].value = counter.add(totals[p, v].value, x)
            for p, v in cells:
                for k, x in enumerate(counter.widened(totals[p, v].value)):
                    f = (v * counter.spread + k) * self.lanes
                    counts[p].store(f, counts[p].load(f) + x)


def tiling_for(processor: Processor, pixels: int, filters: int, planar: bool) -> Tiling:
    """Return the largest tile that so many pixels, and filters in a group, make good use of."""
    counter, lanes = counters.counter_for(processor), processor.vector_bytes // 4
    vectors = counter.most_vectors(processor)
    while vectors > 1 and filters <= vectors // 2 * counter.spread * lanes:
        vectors //= 2
    return Tiling(counter, _TILE_PIXELS if 2 * pixels > _TILE_PIXELS else 1, vectors, lanes, planar)


def _find_offsets(offsets: View, codes: View, sizes: Sizes) -> None:
    """Note the bytes from a window's first code to that for each word of the panel."""
    down, across, words = sizes.down, sizes.across, codes.shape[1]
    for i in loop(down.kernel):
        for j in loop(across.kernel):
            tap = codes[i * down.dilation * across.padded + j * across.dilation]
            for word in loop(words):
                offsets[(i * across.kernel + j) * words + word] = tap[word].address - codes.address


def _write_pixels(run: Piece, counts: View, terms: View) -> None:
    (pixels, filters), dtype, lanes = run.output.shape, run.output.dtype, run.output.lanes
    for f in loop(0, filters, lanes):
        scale, bias = run.scale.load_within(f), run.bias.load_within(f)
        for p in loop(pixels):
            count = load(counts[p, f].address, torch.int32, lanes)
            sums = terms[p].splat().resized(lanes) - (count + count)
            run.output[p].store_within(f, sums.to(dtype) * scale + bias)


def _write_planes(job: Job, run: Piece, counts: View, terms: View) -> None:
    (pixels, filters), dtype, lanes = run.output.shape, run.output.dtype, run.output.lanes
    area, first = job.output_planes.shape[3], run.first_pixel
    for image, start, stop in signs.runs(first, first + pixels, area):
        planes = job.output_planes[image, run.group, run.first_filter :, start:stop]
        for f in loop(0, filters, lanes):
            for p in loop(0, stop - start, lanes):
                at = image * area + start + p - first
                square = [load(counts[at + i, f].address, torch.int32, lanes) for i in range(lanes)]
                seen = load(terms[at].address, torch.int32, lanes)
                for i, count in enumerate(transposed(square)):
                    with when(f + i < filters, likely=True):
                        scale, bias = run.scale[f + i].splat(), run.bias[f + i].splat()
                        sums = seen - (count + count)
                        planes[f + i].store_within(p, sums.to(dtype) * scale + bias)
                        prefetch(planes[f + i, p + RUN].address, locality=2)
