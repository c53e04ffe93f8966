"""What all kernels of the packed convolution share: their arguments, and the pieces of work.

A kernel takes the address of int64 words: a zero that counts its threads, the addresses of the
input, the bits, the scale, the bias, the output and the scratch memory, and then the `Sizes`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from torchnerv.compiler.backends.cpu.primitives import sync
from torchnerv.compiler.backends.cpu.primitives.scalars import Bool, Int, either, loop, smaller
from torchnerv.compiler.backends.cpu.primitives.target import CACHE_LINE
from torchnerv.compiler.backends.cpu.primitives.views import View, Words
from torchnerv.ops.binary.reference import WORD

Size: TypeAlias = Any
"""An `int` while a call is planned, and an `Int` while a kernel is written."""

Array: TypeAlias = tuple[torch.dtype, tuple[Size, ...]]
"""The dtype and the shape of a contiguous array."""


class Axis(NamedTuple):
    """The rows or the columns of the images."""

    inputs: Size
    outputs: Size
    kernel: Size
    stride: Size
    padding: Size
    dilation: Size

    @property
    def padded(self) -> Size:
        return self.inputs + 2 * self.padding

    @property
    def span(self) -> Size:
        """The inputs from the kernel's first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1

    def source(self, output: Int, tap: Int) -> Int:
        """Return the position in the input that an output sees through a tap of the kernel."""
        return output * self.stride + tap * self.dilation - self.padding

    def contains(self, position: Int) -> Bool:
        return (position >= 0) & (position < self.inputs)


class Sizes(NamedTuple):
    down: Axis
    across: Axis
    batch: Size
    groups: Size
    channels: Size  # of a group
    filters: Size  # of a group
    words: Size  # of a filter
    threads: Size
    piece_pixels: Size  # of the output, in one piece of work
    piece_filters: Size
    band_inputs: Size  # the most pixels of the padded input that a piece sees, if it is a band

    @property
    def pixels(self) -> Size:
        """Those of the output, in all images."""
        return self.batch * self.down.outputs * self.across.outputs

    def encoded(self) -> tuple[int, ...]:
        return *self.down, *self.across, *self[2:]


def divide_up(size: Size, unit: Size) -> Size:
    return (size + unit - 1) // unit


def scratch_offsets(arrays: Sequence[Array]) -> list[Size]:
    """Return where each array starts in a thread's scratch memory, and then its size in bytes."""
    offsets = [0]
    for dtype, shape in arrays:
        # An odd number of lines makes the arrays start in different sets of the cache.
        lines = divide_up(math.prod(shape) * dtype.itemsize, CACHE_LINE) | 1
        offsets.append(offsets[-1] + lines * CACHE_LINE)
    return offsets


def patches_array(sizes: Sizes, pixels: int, dtype: torch.dtype) -> Array:
    """Return what `Job.gather` fills. One more line to a row spreads a column over the cache."""
    return dtype, (pixels, sizes.words * WORD + CACHE_LINE // dtype.itemsize)


def _contiguous(address: Int, dtype: torch.dtype, shape: Sequence[Size]) -> View:
    strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    return View(address, dtype, shape, strides)


class Piece(NamedTuple):
    """Some pixels of the output, and some filters of one group."""

    first_pixel: Int
    first_filter: Int  # within the group
    group: Int
    words: View  # [word, filter]
    scale: View
    bias: View
    output: View  # [pixel, filter]

    def part(self, pixels: slice, filters: slice) -> "Piece":
        starts = self.first_pixel + pixels.start, self.first_filter + filters.start
        arrays = self.words[:, filters], self.scale[filters], self.bias[filters]
        return Piece(*starts, self.group, *arrays, self.output[pixels, filters])


class Job:
    """One thread's view of a call, while a kernel is written.

    Attributes:
        input: `[image, row, column, group, channel]`.
        planar_input: The same, if the memory holds a plane for each channel.
        output_planes: `[image, group, filter, pixel]`, for an output that does so.
    """

    def __init__(self, address: Int, dtype: torch.dtype) -> None:
        words = Words(address)
        self._thread = sync.take_number(words.address_of_next())
        input, bits, scale, bias, output, self._scratch = (words.integer() for _ in range(6))
        down, across = (Axis(*(words.integer() for _ in Axis._fields)) for _ in range(2))
        self.sizes = sizes = Sizes(down, across, *(words.integer() for _ in Sizes._fields[2:]))

        images, filters = (sizes.batch, down.inputs, across.inputs), (sizes.groups, sizes.filters)
        self._pixels = sizes.pixels
        self.input = _contiguous(input, dtype, (*images, sizes.groups, sizes.channels))
        self._words = _contiguous(bits, torch.int32, (sizes.words, *filters))
        self._scale, self._bias = (_contiguous(start, dtype, filters) for start in (scale, bias))
        self._output = _contiguous(output, dtype, (self._pixels, *filters))
        planes = _contiguous(input, dtype, (sizes.batch, sizes.groups, sizes.channels, *images[1:]))
        strides = [planes.strides[axis] for axis in (0, 3, 4, 1, 2)]
        self.planar_input = View(input, dtype, self.input.shape, strides)
        area = down.outputs * across.outputs
        self.output_planes = _contiguous(output, dtype, (sizes.batch, *filters, area))

    def scratch(self, arrays: Sequence[Array]) -> list[View]:
        """Return this thread's own arrays, which start uninitialised."""
        *offsets, size = scratch_offsets(arrays)
        start = self._scratch + self._thread * size
        return [_contiguous(start + at, *array) for at, array in zip(offsets, arrays, strict=True)]

    def pieces(self) -> Iterator[Piece]:
        """Loop over this thread's pieces of work."""
        sizes = self.sizes
        shares = divide_up(sizes.filters, sizes.piece_filters)
        count = divide_up(self._pixels, sizes.piece_pixels) * sizes.groups * shares
        for piece in loop(*((self._thread + k) * count // sizes.threads for k in (0, 1))):
            rest, share = divmod(piece, shares)
            run, group = divmod(rest, sizes.groups)
            pixels = slice(run * sizes.piece_pixels, (run + 1) * sizes.piece_pixels)
            own = group, slice(share * sizes.piece_filters, (share + 1) * sizes.piece_filters)
            arrays = self._words[:, *own], self._scale[own], self._bias[own]
            yield Piece(pixels.start, own[1].start, group, *arrays, self._output[pixels, *own])

    def locate(self, pixel: Int) -> tuple[Int, Int, Int]:
        """Return an output pixel's image, row and column. Past the end, those of the last one."""
        line, column = divmod(smaller(pixel, self._pixels - 1), self.sizes.across.outputs)
        return *divmod(line, self.sizes.down.outputs), column

    def gather(self, patches: View, piece: Piece) -> None:
        """Fill each row of `patches` with the values that a pixel sees, in a filter's order."""
        down, across, channels = self.sizes.down, self.sizes.across, self.sizes.channels
        for p in loop(patches.shape[0]):
            image, row, column = self.locate(piece.first_pixel + p)
            taps = _contiguous(
                patches[p].address, patches.dtype, (down.kernel, across.kernel, channels)
            )
            for i in loop(down.kernel):
                for j in loop(across.kernel):
                    y, x = down.source(row, i), across.source(column, j)
                    with either(down.contains(y) & across.contains(x)) as (inside, in_the_padding):
                        with inside:
                            taps[i, j].copy_from(self.input[image, y, x, piece.group])
                        with in_the_padding:
                            taps[i, j].clear()
            patches[p, down.kernel * across.kernel * channels : self.sizes.words * WORD].clear()


class Kernel(NamedTuple):
    """One way to convolve.

    Attributes:
        name: Tells its code from any other's.
        scratch: Lists the arrays that a thread needs.
        convolve: Writes the code for a piece, given the `Job`, the `Piece` and those arrays.
    """

    name: str
    scratch: Callable[[Sizes, torch.dtype], list[Array]]
    convolve: Callable[..., None]

    def emit(self, dtype: torch.dtype, words: Int) -> None:
        job = Job(words, dtype)
        arrays = job.scratch(self.scratch(job.sizes, dtype))
        for piece in job.pieces():
            self.convolve(job, piece, *arrays)
