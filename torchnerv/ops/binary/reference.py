"""The format of packed filters, and their convolution by way of floats.

A filter's weights are listed by kernel row, then kernel column, then channel, and filled up with
zeros to whole words of 32. `bits[word, filter]` is four uint8, which hold a word from the lowest
bit of the first byte up. 1 is positive.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv._compat.modes import in_dispatch_mode
from torchnerv.utils.operators import exporting_onnx, recording, wants_plain_operations
from torchnerv.utils.transfer import traced

WORD = 32

Pair = tuple[int, int]


class Window(NamedTuple):
    """Rows and columns of each. `padding` is zeros on both sides."""

    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    def output_size(self, size: Pair) -> Pair:
        rows, columns = (
            (n + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for n, kernel, stride, padding, dilation in zip(size, *self[:4], strict=True)
        )
        return rows, columns


def words_for(weights: int) -> int:
    return -(-weights // WORD)


def has_channels_last(images: Tensor) -> bool:
    """Whether a pixel's channels are adjacent in memory, in images that are not contiguous."""
    return images.stride(1) == 1 and not images.is_contiguous()


def _places(device: torch.device) -> Tensor:
    # torch cannot export a loop whose step calls `torch.tensor`.
    return (2 ** torch.arange(8, device=device)).to(torch.uint8)


def pack(weight: Tensor) -> Tensor:
    """The signs of `[filters, channels, rows, columns]`. Zero counts as negative."""
    signs = (weight > 0).movedim(1, -1).flatten(1).to(torch.uint8)
    signs = F.pad(signs, (0, -signs.shape[1] % WORD)).unflatten(1, (-1, 4, 8))
    return (signs * _places(weight.device)).sum(3, dtype=torch.uint8).transpose(0, 1).contiguous()


def _bits_of(codes: Tensor) -> Tensor:
    """Add an axis for the eight bits of each byte, on which a set bit is not zero."""
    if not torch.jit.is_tracing():
        return codes[..., None] & _places(codes.device)
    # The TorchScript exporter to ONNX has `&` only for booleans.
    places = 2 ** torch.arange(8, dtype=torch.int32, device=codes.device)
    return torch.div(codes.int()[..., None], places, rounding_mode="trunc") % 2


def unpack(bits: Tensor, scale: Tensor, channels: int, kernel: Pair) -> Tensor:
    """Filters of `+scale` and `-scale`."""
    signs = _bits_of(bits.transpose(0, 1)).flatten(1)
    signs = signs[:, : kernel[0] * kernel[1] * channels].bool()
    weight = torch.where(signs, scale[:, None], -scale[:, None])
    return weight.view(-1, *kernel, channels).permute(0, 3, 1, 2).contiguous()


def signs_of(input: Tensor) -> Tensor:
    """Return 1 where the input is above 0, and -1 elsewhere.

    The gradient passes unchanged where the input lies in [-1, 1].
    """
    signs = torch.where(input > 0, 1, -1).to(input.dtype)
    # A graph may be given an input that needs a gradient, whether or not its example did.
    may_need_gradient = input.requires_grad or traced() or recording() or in_dispatch_mode()
    if not may_need_gradient or exporting_onnx() or wants_plain_operations():
        return signs
    passing = torch.where(input.abs() <= 1, input, 0)
    return signs + (passing - passing.detach())


def whole(sums: Tensor) -> Tensor:
    """Round a convolution of 1 and -1, which is inexact by Winograd's method or by FFT.

    The gradient passes unchanged.
    """
    return sums + (sums.detach().round() - sums.detach())


def _scaled(sums: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    if exporting_onnx():
        # The sums are whole already. But ONNX Runtime would move a product that follows at once
        # into the weights, and a sum of 0 would then come out as noise of either sign.
        sums = sums.round()
    return (sums * scale + bias).to(sums.dtype)


def convolve_signs(
    input: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, window: Window
) -> Tensor:
    """Convolve the input's signs with weights of 1 and -1, and only then scale the whole sums."""
    sums = F.conv2d(signs_of(input), weight, None, *window[1:])
    if not (exporting_onnx() or wants_plain_operations()):  # an export does its own arithmetic
        sums = whole(sums)
    return _scaled(sums, scale[:, None, None], bias[:, None, None])


def conv2d(
    input: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor,
    window: Window,
    binary_input: bool = False,
) -> Tensor:
    """Convolve the input, or with `binary_input` its signs. The padding is zeros either way."""
    channels = input.shape[1] // window.groups
    if binary_input:
        weight = unpack(bits, torch.ones_like(scale), channels, window.kernel)
        return convolve_signs(input, weight, scale, bias, window)
    return F.conv2d(input, unpack(bits, scale, channels, window.kernel), bias, *window[1:])


def linear(
    input: Tensor, bits: Tensor, scale: Tensor, bias: Tensor, features: int, binary_input: bool
) -> Tensor:
    """Return `conv2d` for rows of `features` in place of pixels, as a product of matrices."""
    weight = unpack(bits, torch.ones_like(scale) if binary_input else scale, features, (1, 1))
    if binary_input:
        return _scaled(F.linear(signs_of(input), weight.flatten(1)), scale, bias)
    return F.linear(input, weight.flatten(1), bias)
