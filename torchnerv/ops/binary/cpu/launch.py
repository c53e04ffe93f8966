"""Checks a packed convolution's tensors, shares it out among threads, and runs the kernel."""

import math
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.compiler.backends.cpu.primitives import memory
from torchnerv.compiler.backends.cpu.primitives.job import encode, require
from torchnerv.compiler.backends.cpu.primitives.kernel import Kernel, launch_words
from torchnerv.ops.binary.cpu import permuting
from torchnerv.ops.binary.cpu.kernel import TILE_BYTES, Axis, convolve
from torchnerv.ops.binary.reference import WORD, Window, words_for

_LEAST_SHARE = 64  # filters. Fewer would not repay another thread's tables.
_BAND = 192  # output pixels
_MOST_SEEN = 1024  # input pixels, whose tables stay in the second cache
_LEAST_WORK = 2**20  # multiply-adds for each thread


class _Plan(NamedTuple):
    kernel: Kernel
    threads: int
    output: tuple[int, int, int, int]  # channels last
    words: int
    numbers: tuple[int, ...]  # the fields of a `Convolution` before its arrays
    scratch: tuple[memory.Shape, ...]
    indices: tuple[memory.Shape, ...]


def _band(shape: torch.Size, window: Window, tiles: int, threads: int) -> tuple[int, int]:
    """Return how many output pixels share their tables, and how many input pixels those see.

    That is (0, 0) where windows hardly overlap, or a word of weights would belong to two taps.
    """
    (_, channels, height, width), taps = shape, math.prod(window.kernel)
    (rows, columns), (down, across) = window.output_size((height, width)), window.padding
    wanted = -(-max(_BAND, 3 * columns) // permuting.PIXELS)
    pixels = -(-tiles // (-(-tiles // (wanted * threads)) * threads)) * permuting.PIXELS
    onwards = -(-(pixels - 1) // columns)  # from a band's first line of output to its last
    between = max(0, height + 2 * down - rows * window.stride[0])  # input lines from image to image
    lines = onwards * window.stride[0] + -(-onwards // rows) * between
    seen = (lines + (window.kernel[0] - 1) * window.dilation[0] + 1) * (width + 2 * across)
    pays = seen <= min(_MOST_SEEN, pixels * taps // 2)
    return (pixels, seen) if pays and channels // window.groups % WORD == 0 else (0, 0)


@lru_cache(maxsize=256)
def _plan(shape: torch.Size, filters: int, window: Window, itemsize: int, cores: int) -> _Plan:
    (batch, channels, height, width), groups = shape, window.groups
    size, each = window.output_size((height, width)), filters // groups
    permutes = permuting.AVAILABLE and itemsize == 4
    pixels = permuting.PIXELS if permutes else TILE_BYTES // itemsize
    if channels % groups or filters % groups or min(filters, *size) < 1:
        raise ValueError(f"{filters} filters of {window} do not fit an input of {list(shape)}")
    words = words_for(channels // groups * math.prod(window.kernel))
    tiles = max(1, -(-batch * math.prod(size) // pixels)) * groups
    threads = max(1, min(cores, tiles * pixels * each * words * WORD // _LEAST_WORK))
    share = -(-each // max(1, min(threads // tiles, each // _LEAST_SHARE)))
    band, seen = _band(shape, window, tiles // groups, threads) if permutes else (0, 0)
    numbers = encode((threads, groups, share, band, *map(Axis, size, *window[:4])))
    tables = permuting.BLOCK * permuting.TABLES if permutes else 4 * WORD * pixels
    sums = -(-share // WORD) * WORD * (band or pixels)
    own = (pixels, words * WORD), (WORD, WORD), (seen * permuting.OF_WORD or tables,), (sums,)
    scratch = tuple((threads, *shape) for shape in own)
    indices = (threads, band or pixels), (threads, max(permuting.BLOCK, math.prod(window.kernel)))
    kernel = permuting.convolve if permutes else convolve
    return _Plan(kernel, threads, (batch, *size, filters), words, tuple(numbers), scratch, indices)


def conv2d(input: Tensor, bits: Tensor, scale: Tensor, bias: Tensor, window: Window) -> Tensor:
    """The result has its channels last.

    The arrays are encoded without making views, each of which costs 1% of a small call.
    """
    dtype, filters = input.dtype, scale.shape[0]
    plan = _plan(input.shape, filters, window, dtype.itemsize, torch.get_num_threads())
    input = input.contiguous(memory_format=torch.channels_last)
    bits = require("bits", bits, (plan.words, filters, 4), torch.uint8, contiguous=True)
    scale, bias = (
        require("scale", scale, (filters,), dtype),
        require("bias", bias, (filters,), dtype),
    )
    output, (batch, channels, height, width) = memory.empty(plan.output, dtype), input.shape
    if batch:
        block, scratch = memory.scratch(dtype, plan.scratch, plan.indices)
        arrays = (
            (input.data_ptr(), batch, height, width, channels),
            (height * width * channels, width * channels, channels, 1),
            (bits.data_ptr(), plan.words, filters, filters, 1),
            (scale.data_ptr(), filters, 1),
            (bias.data_ptr(), filters, 1),
            (output.data_ptr(), output.numel() // filters, filters, filters, 1),
        )
        launch_words(plan.kernel, [*chain(plan.numbers, *arrays, *scratch)], dtype, plan.threads)
        memory.give_back(block)
    return output.permute(0, 3, 1, 2)
