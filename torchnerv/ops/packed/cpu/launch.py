"""Checks a packed convolution's tensors, shares it out among threads, and runs the kernel."""

import math
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.ops.cpu import memory
from torchnerv.ops.cpu.job import encode, require
from torchnerv.ops.cpu.kernel import Kernel, launch_words
from torchnerv.ops.packed.cpu import permuting
from torchnerv.ops.packed.cpu.kernel import TILE_BYTES, Axis, convolve
from torchnerv.ops.packed.reference import WORD, Window, words_for

_LEAST_SHARE = 64  # filters. Fewer would not repay another thread's tables.
_LEAST_WORK = 2**20  # multiply-adds for each thread


class _Plan(NamedTuple):
    kernel: Kernel
    threads: int
    output: tuple[int, int, int, int]  # channels last
    words: int
    numbers: tuple[int, ...]  # the fields of a `Convolution` before its arrays
    scratch: tuple[memory.Shape, ...]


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
    numbers = encode((threads, groups, share, *map(Axis, size, *window[:4])))
    tables = permuting.BLOCK * permuting.TABLES if permutes else 4 * WORD * pixels
    own = (pixels, words * WORD), (WORD, WORD), (tables,), ((share + WORD) * pixels,)
    scratch = tuple((threads, *shape) for shape in own)
    kernel = permuting.convolve if permutes else convolve
    return _Plan(kernel, threads, (batch, *size, filters), words, tuple(numbers), scratch)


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
        _block, scratch = memory.scratch(dtype, plan.scratch, ())
        arrays = (
            (input.data_ptr(), batch, height, width, channels),
            (height * width * channels, width * channels, channels, 1),
            (bits.data_ptr(), plan.words, filters, filters, 1),
            (scale.data_ptr(), filters, 1),
            (bias.data_ptr(), filters, 1),
            (output.data_ptr(), output.numel() // filters, filters, filters, 1),
        )
        launch_words(plan.kernel, [*chain(plan.numbers, *arrays, *scratch)], dtype, plan.threads)
    return output.permute(0, 3, 1, 2)
