"""Checks a packed convolution's tensors, shares it out among threads, and runs the kernel."""

import torch
from torch import Tensor

from torchnerv.ops.cpu import memory
from torchnerv.ops.cpu.job import require
from torchnerv.ops.cpu.kernel import launch
from torchnerv.ops.packed.cpu.kernel import TILE_BYTES, Axis, Convolution, convolve
from torchnerv.ops.packed.reference import WORD, Window, words_for

_LEAST_SHARE = 64  # filters. Fewer would not repay another thread's tables.
_LEAST_WORK = 2**20  # multiply-adds for each thread


def conv2d(input: Tensor, bits: Tensor, scale: Tensor, bias: Tensor, window: Window) -> Tensor:
    """The result has its channels last."""
    (batch, channels, height, width), dtype, filters = input.shape, input.dtype, len(scale)
    size, groups = window.output_size((height, width)), window.groups
    if channels % groups or filters % groups or min(size) < 1:
        raise ValueError(
            f"{filters} filters of {window} do not fit an input of {list(input.shape)}"
        )
    depth = WORD * words_for(channels // groups * window.kernel[0] * window.kernel[1])
    bits = require("bits", bits, (depth // WORD, filters, 4), torch.uint8, contiguous=True)
    output = memory.empty((batch * size[0] * size[1], filters), dtype)
    if output.numel():
        pixels, each = TILE_BYTES // dtype.itemsize, filters // groups
        threads = max(1, min(torch.get_num_threads(), output.numel() * depth // _LEAST_WORK))
        tiles = -(-len(output) // pixels) * groups
        share = -(-each // max(1, min(threads // tiles, each // _LEAST_SHARE)))
        shapes = (pixels, depth), (WORD, WORD), (4 * WORD * pixels,), ((share + WORD) * pixels,)
        _block, scratch = memory.scratch(dtype, tuple((threads, *shape) for shape in shapes), ())
        tensors = (
            require("input", input.permute(0, 2, 3, 1), (batch, height, width, channels), dtype),
            bits.view(torch.int32)[..., 0],
            require("scale", scale, (filters,), dtype),
            require("bias", bias, (filters,), dtype),
        )
        down, across = map(Axis, size, *window[:4])
        job = Convolution(threads, groups, share, down, across, *tensors, output, *scratch)
        launch(convolve, job, dtype, threads)
    return output.view(batch, *size, filters).permute(0, 3, 1, 2)
