"""Convolution in torch's own kernels, with the weights unpacked for the one call."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.ops.binary.reference import Window, convolve_signs, has_channels_last


@cache
def _signs(dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[256, 8]`: those of each byte."""
    with torch.inference_mode(False):
        bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
        return (2 * bits - 1).to(dtype)


def conv2d(
    input: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor,
    window: Window,
    binary_input: bool = False,
) -> Tensor:
    (rows, columns), channels = window.kernel, input.shape[1] // window.groups
    codes = bits.transpose(0, 1).to(torch.int32, memory_format=torch.contiguous_format)
    weight = torch.embedding(_signs(scale.dtype, scale.device), codes)
    if not binary_input:
        weight.mul_(scale.view(-1, 1, 1, 1))
    shape = (len(scale), channels, rows, columns)
    weight = weight.as_strided(shape, (weight.stride(0), 1, columns * channels, channels))
    # The weight's layout decides the result's.
    weight = weight if has_channels_last(input) else weight.contiguous()
    if binary_input:
        return convolve_signs(input, weight, scale, bias, window)
    return F.conv2d(input, weight, bias, *window[1:])
