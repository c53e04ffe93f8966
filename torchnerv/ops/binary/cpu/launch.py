"""Checks a packed convolution's tensors, shares it out among threads, and runs a kernel."""

import math
from array import array
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.compiler.backends.cpu.primitives import machine_code, memory, target, threads
from torchnerv.ops.binary.cpu import counting, lookup, permuting, signs
from torchnerv.ops.binary.cpu.job import Axis, Kernel, Sizes, divide_up, scratch_offsets
from torchnerv.ops.binary.reference import WORD, Window, words_for

_LEAST_FILTERS = 64  # in a piece of work. Fewer would not repay another thread's tables.
_BAND = 192  # output pixels
_MOST_BAND_INPUTS = 1024  # pixels, whose tables stay in the second cache
_LEAST_WORK = 2**20  # for each thread: multiply-adds, or words of signs that are compared
_MOST_BAND, _BAND_WORDS = 1536, 2**13  # of binary input: a band's pixels, and their words of signs
_PANEL_COST = 4  # Filling a panel takes about as long as counting for so many pixels.


class _Plan(NamedTuple):
    function: machine_code.Native
    sizes: Sizes
    encoded_sizes: array
    scratch_bytes: int
    output_shape: tuple[int, int, int, int]  # in the order of its memory


def _in_bands(sizes: Sizes, tiles: int) -> Sizes | None:
    """Return the sizes for pieces that are bands of the output's tiles of pixels.

    That is None where windows hardly overlap, or a word of weights would belong to two taps.
    """
    down, across, tile = sizes.down, sizes.across, permuting.TILE_PIXELS
    wanted = divide_up(max(_BAND, 3 * across.outputs), tile)
    bands = divide_up(tiles, wanted * sizes.threads) * sizes.threads
    pixels = divide_up(tiles, bands) * tile
    onwards = divide_up(pixels - 1, across.outputs)  # from a band's first output line to its last
    between_images = max(0, down.padded - down.outputs * down.stride)
    lines = onwards * down.stride + divide_up(onwards, down.outputs) * between_images
    inputs = (lines + down.span) * across.padded
    pays = inputs <= min(_MOST_BAND_INPUTS, pixels * down.kernel * across.kernel // 2)
    if not pays or sizes.channels % WORD:
        return None
    return sizes._replace(piece_pixels=pixels, band_inputs=inputs)


def _for_floats(
    sizes: Sizes, dtype: torch.dtype, processor: target.Processor
) -> tuple[Kernel, Sizes]:
    """Choose the kernel for a float input, and the pieces of work for at most `sizes.threads`."""
    permutes = dtype == torch.float32 and processor.has("avx512f")
    pixels = permuting.TILE_PIXELS if permutes else lookup.tile_pixels(dtype)
    tiles = max(1, divide_up(sizes.pixels, pixels))
    work = tiles * pixels * sizes.groups * sizes.filters * sizes.words * WORD
    count = max(1, min(sizes.threads, work // _LEAST_WORK))
    shares = max(1, min(count // (tiles * sizes.groups), sizes.filters // _LEAST_FILTERS))
    filters = divide_up(sizes.filters, shares)
    sizes = sizes._replace(threads=count, piece_pixels=pixels, piece_filters=filters)
    if permutes and (banded := _in_bands(sizes, tiles)):
        return permuting.BY_BANDS, banded
    return permuting.BY_PATCHES if permutes else lookup.KERNEL, sizes


def _for_signs(sizes: Sizes, planar: bool, processor: target.Processor) -> tuple[Kernel, Sizes]:
    """The same for a binary input. Threads split the pixels, or the filters if those are few."""
    down, across, pixels = sizes.down, sizes.across, max(1, sizes.pixels)
    planar = planar and max(axis.inputs * axis.outputs for axis in (down, across)) > 1
    tiling = counting.tiling_for(processor, pixels, sizes.filters, planar)
    panels, words = divide_up(sizes.filters, tiling.filters), words_for(sizes.channels)
    for_a_pixel = sizes.groups * panels * tiling.filters * down.kernel * across.kernel * words
    count = max(1, min(sizes.threads, (pixels + _PANEL_COST) * for_a_pixel // _LEAST_WORK))
    # Each band packs the input again that it shares with the next, so that must be little of it.
    shared = signs.reach(sizes) // (down.stride * across.stride)
    wanted = max(counting.RUN, 4 * shared, min(_MOST_BAND, _BAND_WORDS // max(1, words)))
    bands = divide_up(pixels, wanted)
    if pixels >= count * counting.RUN or panels * sizes.groups < count:
        bands = divide_up(bands, count) * count
    band = divide_up(pixels, bands * tiling.pixels) * tiling.pixels
    shares = min(panels, divide_up(count, bands * sizes.groups))
    return tiling.kernel(), sizes._replace(
        threads=count,
        piece_pixels=band,
        piece_filters=divide_up(panels, shares) * tiling.filters,
        band_inputs=signs.most_places(sizes, min(band, pixels)),
    )


@lru_cache(maxsize=256)
def _plan(
    shape: torch.Size,
    filters: int,
    window: Window,
    dtype: torch.dtype,
    binary_input: bool,
    planar: bool,
    cores: int,
    processor: target.Processor,
) -> _Plan:
    (batch, channels, height, width), groups = shape, window.groups
    if min(*window.kernel, *window.stride, *window.dilation, groups) < 1 or min(window.padding) < 0:
        raise ValueError(f"{window} must have positive sizes, and no negative padding")
    size = window.output_size((height, width))
    if channels % groups or filters % groups or min(filters, channels, *size) < 1:
        raise ValueError(f"{filters} filters of {window} do not fit an input of {list(shape)}")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"the input must be torch.float32 or torch.float64, got {dtype}")
    down, across = map(Axis, (height, width), size, *window[:4])
    words = words_for(channels // groups * math.prod(window.kernel))
    layer = batch, groups, channels // groups, filters // groups, words
    sizes = Sizes(down, across, *layer, cores, piece_pixels=0, piece_filters=0, band_inputs=0)
    if binary_input:
        kernel, sizes = _for_signs(sizes, planar, processor)
    else:
        kernel, sizes = _for_floats(sizes, dtype, processor)
    key = f"{machine_code.fingerprint(Path(__file__).parent)} {kernel.name} {dtype}"
    function = machine_code.native_function(key, partial(kernel.emit, dtype))
    scratch_bytes = sizes.threads * scratch_offsets(kernel.scratch(sizes, dtype))[-1]
    output_shape = (batch, filters, *size) if planar else (batch, *size, filters)
    return _Plan(function, sizes, array("q", sizes.encoded()), scratch_bytes, output_shape)


def _checked(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return the tensor as a kernel may read it."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on the CPU, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
    return tensor.contiguous()


def conv2d(
    input: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor,
    window: Window,
    binary_input: bool = False,
    planar: bool = False,
) -> Tensor:
    """Return `reference.conv2d`, with the channels last in memory.

    Args:
        planar: Return it contiguous instead. Only the kernel for `binary_input` can.
    """
    if not input.is_cpu or input.dim() != 4:
        raise ValueError(
            f"the input must be [B, C, H, W] on the CPU, got {list(input.shape)} on {input.device}"
        )
    assert binary_input or not planar
    dtype, filters, cores = input.dtype, scale.shape[0], torch.get_num_threads()
    plan = _plan(input.shape, filters, window, dtype, binary_input, planar, cores, target.CPU)
    input = input.contiguous() if planar else input.contiguous(memory_format=torch.channels_last)
    bits = _checked("bits", bits, (plan.sizes.words, filters, 4), torch.uint8)
    scale = _checked("scale", scale, (filters,), dtype)
    bias = _checked("bias", bias, (filters,), dtype)
    output = memory.empty(plan.output_shape, dtype)
    if plan.sizes.batch:
        scratch = memory.borrow(plan.scratch_bytes)
        addresses = [x.data_ptr() for x in (input, bits, scale, bias, output, scratch)]
        job = array("q", [0, *addresses]) + plan.encoded_sizes
        threads.run(plan.function, job, plan.sizes.threads)
        memory.give_back(scratch)
    return output if planar else output.permute(0, 3, 1, 2)
