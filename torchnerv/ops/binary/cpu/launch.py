"""Checks a packed convolution's tensors, shares it out among threads, and runs a kernel."""

import math
from array import array
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.compiler.backends.cpu.primitives import machine_code, memory, target, threads
from torchnerv.ops.binary.cpu import lookup, permuting
from torchnerv.ops.binary.cpu.job import Axis, Kernel, Sizes, divide_up, scratch_offsets
from torchnerv.ops.binary.reference import WORD, Window, words_for

_LEAST_FILTERS = 64  # in a piece of work. Fewer would not repay another thread's tables.
_BAND = 192  # output pixels
_MOST_BAND_INPUTS = 1024  # pixels, whose tables stay in the second cache
_LEAST_WORK = 2**20  # multiply-adds for each thread


class _Plan(NamedTuple):
    function: machine_code.Native
    sizes: Sizes
    encoded_sizes: array
    scratch_bytes: int
    output_shape: tuple[int, int, int, int]  # channels last


def _in_bands(sizes: Sizes, tiles: int) -> Sizes | None:
    """Return the sizes for pieces that are bands of the output's tiles of pixels.

    That is None where windows hardly overlap, or a word of weights would belong to two taps.
    """
    down, across, tile = sizes.down, sizes.across, permuting.TILE_PIXELS
    wanted = divide_up(max(_BAND, 3 * across.outputs), tile)
    bands = divide_up(tiles, wanted * sizes.threads) * sizes.threads
    pixels = divide_up(tiles, bands) * tile
    onwards = divide_up(pixels - 1, across.outputs)  # from a band's first output line to its last
    between_images = max(0, down.inputs + 2 * down.padding - down.outputs * down.stride)
    lines = onwards * down.stride + divide_up(onwards, down.outputs) * between_images
    inputs = (lines + (down.kernel - 1) * down.dilation + 1) * (across.inputs + 2 * across.padding)
    pays = inputs <= min(_MOST_BAND_INPUTS, pixels * down.kernel * across.kernel // 2)
    if not pays or sizes.channels % WORD:
        return None
    return sizes._replace(piece_pixels=pixels, band_inputs=inputs)


def _compiled(kernel: Kernel, dtype: torch.dtype) -> machine_code.Native:
    sources = machine_code.fingerprint(Path(__file__).parent)
    key = f"{sources} {kernel.convolve.__module__}.{kernel.convolve.__name__} {dtype}"
    return machine_code.native_function(key, partial(kernel.emit, dtype))


@lru_cache(maxsize=256)
def _plan(
    shape: torch.Size,
    filters: int,
    window: Window,
    dtype: torch.dtype,
    cores: int,
    processor: target.Processor,
) -> _Plan:
    (batch, channels, height, width), groups = shape, window.groups
    size = window.output_size((height, width))
    if channels % groups or filters % groups or min(filters, *size) < 1:
        raise ValueError(f"{filters} filters of {window} do not fit an input of {list(shape)}")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"the input must be torch.float32 or torch.float64, got {dtype}")
    permutes = dtype == torch.float32 and processor.has("avx512f")
    pixels = permuting.TILE_PIXELS if permutes else lookup.tile_pixels(dtype)
    words, each = words_for(channels // groups * math.prod(window.kernel)), filters // groups
    tiles = max(1, divide_up(batch * math.prod(size), pixels))
    count = max(1, min(cores, tiles * pixels * filters * words * WORD // _LEAST_WORK))
    shares = max(1, min(count // (tiles * groups), each // _LEAST_FILTERS))
    down, across = map(Axis, (height, width), size, *window[:4])
    layer = batch, groups, channels // groups, each, words
    sizes = Sizes(down, across, *layer, count, pixels, divide_up(each, shares), band_inputs=0)
    kernel = permuting.BY_PATCHES if permutes else lookup.KERNEL
    if permutes and (banded := _in_bands(sizes, tiles)):
        kernel, sizes = permuting.BY_BANDS, banded
    scratch_bytes = count * scratch_offsets(kernel.scratch(sizes, dtype))[-1]
    encoded = array("q", sizes.encoded())
    return _Plan(_compiled(kernel, dtype), sizes, encoded, scratch_bytes, (batch, *size, filters))


def _checked(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return the tensor as a kernel may read it."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on the CPU, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
    return tensor.contiguous()


def conv2d(input: Tensor, bits: Tensor, scale: Tensor, bias: Tensor, window: Window) -> Tensor:
    """Return `reference.conv2d`, with the channels last in memory."""
    dtype, filters = input.dtype, scale.shape[0]
    plan = _plan(input.shape, filters, window, dtype, torch.get_num_threads(), target.CPU)
    input = input.contiguous(memory_format=torch.channels_last)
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
    return output.permute(0, 3, 1, 2)
