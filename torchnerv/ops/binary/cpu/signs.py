"""Takes the signs of the input that a band of output pixels sees, and finds each pixel's window.

A *place* numbers the pixels of the padded input through all lines of all images. So a band sees one
range of places, and each tap lies at a fixed distance from its window's corner.
"""

from collections.abc import Callable, Iterator

import torch

from torchnerv.compiler.backends.cpu.primitives.scalars import (
    I32,
    I64,
    Int,
    Variable,
    builder,
    either,
    larger,
    loop,
    prefetch,
    select,
    smaller,
    when,
)
from torchnerv.compiler.backends.cpu.primitives.target import CACHE_LINE
from torchnerv.compiler.backends.cpu.primitives.vectors import (
    Vector,
    constant,
    first_lanes,
    load,
    load_masked,
    where,
)
from torchnerv.compiler.backends.cpu.primitives.views import View
from torchnerv.ops.binary.cpu.job import Axis, Job, Piece, Size, Sizes, divide_up
from torchnerv.ops.binary.reference import WORD


def runs(start: Int, stop: Int, length: Int) -> Iterator[tuple[Int, Int, Int]]:
    """Loop over the rows of some length that a range meets, with its start and stop in each."""
    for row in loop(start // length, divide_up(stop, length)):
        yield row, larger(start - row * length, 0), smaller(stop - row * length, length)


def reach(sizes: Sizes) -> Size:
    """Return how many places there are from a window's first tap to its last."""
    return (sizes.down.span - 1) * sizes.across.padded + sizes.across.span


def most_places(sizes: Sizes, pixels: int) -> int:
    """Return a bound on the places that so many successive pixels of the output see."""
    down, across, steps = sizes.down, sizes.across, pixels - 1
    to_next_line = max(0, down.stride * across.padded - across.outputs * across.stride)
    to_next_image = max(0, down.padded - down.outputs * down.stride) * across.padded
    lines, images = (divide_up(steps, n * across.outputs) for n in (1, down.outputs))
    to_last_corner = steps * across.stride + lines * to_next_line + images * to_next_image
    return min(to_last_corner + reach(sizes), sizes.batch * down.padded * across.padded)


def _place(sizes: Sizes, image: Int, row: Int, column: Int) -> Int:
    """Return that of the corner of an output pixel's window."""
    down, across = sizes.down, sizes.across
    return (image * down.padded + row * down.stride) * across.padded + column * across.stride


def _taps_inside(axis: Axis, output: Int) -> Int:
    count, first = Variable(axis.kernel), axis.source(output, Int(0))
    with when((first < 0) | (first + axis.span > axis.inputs), likely=False):
        for tap in loop(axis.kernel):
            count.value -= select(axis.contains(axis.source(output, tap)), 0, 1)
    return count.value


def find_windows(job: Job, piece: Piece, codes: View, corners: View, terms: View) -> None:
    """Note the address of each pixel's first code, and how many values it sees beside padding.

    Past the piece's last pixel, the corners are those of its first.
    """
    sizes, first, pixels = job.sizes, piece.first_pixel, piece.output.shape[0]
    origin = _place(sizes, *job.locate(first))
    for line, start, stop in runs(first, first + pixels, sizes.across.outputs):
        image, row = divmod(line, sizes.down.outputs)
        in_column = _taps_inside(sizes.down, row) * sizes.channels
        for column in loop(start, stop):
            p = line * sizes.across.outputs + column - first
            corners[p] = codes[_place(sizes, image, row, column) - origin].address
            terms[p] = in_column * _taps_inside(sizes.across, column)
    for p in loop(pixels, corners.shape[0]):
        corners[p] = codes.address


def _as_word(values: Vector) -> Int:
    return Int(builder().zext(builder().bitcast((values > 0).value, I32), I64))


def _of_pixels(codes: View, values: View, encode: Callable[[Int], Int]) -> None:
    """Fill `codes[pixel, word]` from `values[pixel, channel]`, whose channels are adjacent."""
    whole, rest = divmod(values.shape[1], WORD)
    mask = first_lanes(rest, WORD)
    for p in loop(values.shape[0]):
        for word in loop(whole):
            some = load(values[p, word * WORD].address, values.dtype, WORD)
            codes[p, word] = encode(_as_word(some))
        with when(rest > 0):
            some = load_masked(values[p, whole * WORD].address, values.dtype, mask)
            codes[p, whole] = encode(_as_word(some))


def _across_planes(planes: View, mask: Vector | None) -> Vector:
    """Return a word in each lane, for the first pixels of `planes[channel, pixel]`."""
    signs, last = Variable(constant(0, torch.int32, planes.lanes)), planes.shape[0] - 1
    for channel in loop(planes.shape[0]):
        row, doubled = planes[last - channel], signs.value + signs.value
        values = row.load() if mask is None else load_masked(row.address, row.dtype, mask)
        prefetch(row.address + 2 * CACHE_LINE)
        signs.value = where(values > 0, doubled + 1, doubled)
    return signs.value


def _of_planes(codes: View, values: View, encode: Callable[[Int], Int], spare: View) -> None:
    """Fill `codes[pixel]` from a word's `values[pixel, channel]`, whose pixels are adjacent."""
    lanes = values.lanes
    for first in loop(0, values.shape[0], lanes):
        planes = values[first : first + lanes].T
        pixels = planes.shape[1]
        with either(pixels == lanes) as (inside, at_the_edge):
            with inside:
                spare.store(0, _across_planes(planes, None))
            with at_the_edge:
                spare.store(0, _across_planes(planes, first_lanes(pixels, lanes)))
        for p in loop(pixels):
            codes[first + p] = encode(spare[p].item() & 2**WORD - 1)


def take_signs(
    job: Job, piece: Piece, codes: View, encode: Callable[[Int], Int], planar: bool, spare: View
) -> None:
    """Fill `codes[place, word]`, from the corner of the piece's first window on.

    Args:
        encode: Gives the code of a word of signs.
        planar: Whether the input has a plane for each channel.
        spare: Room for a vector of words.
    """
    down, across = job.sizes.down, job.sizes.across
    ends = piece.first_pixel, piece.first_pixel + piece.output.shape[0] - 1
    origin, last = (_place(job.sizes, *job.locate(pixel)) for pixel in ends)
    end = last + reach(job.sizes)

    def lines(input: View) -> Iterator[tuple[View, View]]:
        for line, start, stop in runs(origin, end, across.padded):
            image, row = divmod(line, down.padded)
            with when(down.contains(row - down.padding)):
                first = larger(start, across.padding)
                columns = slice(first - across.padding, stop - across.padding)
                values = input[image, row - down.padding, columns, piece.group]
                yield codes[line * across.padded + first - origin :], values

    with when(down.padding + across.padding > 0):
        codes[: end - origin].clear()
    if planar:
        for word in loop(codes.shape[1]):  # outermost, so that few planes are read at a time
            for own, values in lines(job.planar_input):
                _of_planes(own[:, word], values[:, word * WORD : (word + 1) * WORD], encode, spare)
    else:
        for own, values in lines(job.input):
            _of_pixels(own, values, encode)
