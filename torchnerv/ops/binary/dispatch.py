"""Chooses how a packed convolution runs, and makes the kernels operators."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from torchnerv._compat.modes import transforms_active
from torchnerv.ops.binary import reference, unpacked
from torchnerv.ops.binary.reference import Window
from torchnerv.utils.operators import define, exporting_onnx, wants_plain_operations

# With AVX-512, torch's own convolution is harder to beat.
_LEAST_FILTERS = 128 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 64


def _window(sizes: list[int], groups: int) -> Window:
    a, b, c, d, e, f, g, h = sizes
    return Window((a, b), (c, d), (e, f), (g, h), groups)


@cache
def _launch() -> Callable[..., Tensor]:
    """Import the kernels at their first use, since that loads LLVM."""
    from torchnerv.ops.binary.cpu.launch import conv2d

    return conv2d


def _kernel(
    input: Tensor, bits: Tensor, scale: Tensor, bias: Tensor, sizes: list[int], groups: int
) -> Tensor:
    return _launch()(input, bits, scale, bias, _window(sizes, groups))


def _fake(
    input: Tensor, bits: Tensor, scale: Tensor, bias: Tensor, sizes: list[int], groups: int
) -> Tensor:
    size = _window(sizes, groups).output_size((input.shape[2], input.shape[3]))
    return input.new_empty(input.shape[0], *size, len(scale)).permute(0, 3, 1, 2)


def _kernel_of_signs(
    input: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor,
    sizes: list[int],
    groups: int,
    contiguous: bool,
) -> Tensor:
    return _launch()(input, bits, scale, bias, _window(sizes, groups), True, contiguous)


def _fake_of_signs(
    input: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor,
    sizes: list[int],
    groups: int,
    contiguous: bool,
) -> Tensor:
    output = _fake(input, bits, scale, bias, sizes, groups)
    return output.new_empty(output.shape) if contiguous else output


_operator = define("packed_conv2d", _kernel, _fake)
_operator_of_signs = define("packed_conv2d_of_signs", _kernel_of_signs, _fake_of_signs)


def _repays_tables(input: Tensor, bits: Tensor, window: Window) -> bool:
    """Whether a group has enough filters to share the cost of the kernel's tables.

    For few pixels fewer will do, since unpacking the weights would then cost more.
    """
    filters, pixels = bits.shape[1] // window.groups, input.numel() // input.shape[1]
    return bits.shape[0] > 1 and (filters >= _LEAST_FILTERS or (filters >= 32 and pixels <= 128))


def _repays_counting(input: Tensor, bits: Tensor, window: Window) -> bool:
    """Whether counting bits is the faster way, which spends a word or more on each tap.

    With one or two channels in a group that needs a small window and many filters, or so small an
    input that torch's several calls would take longer.
    """
    taps, filters = window.kernel[0] * window.kernel[1], bits.shape[1] // window.groups
    if input.shape[1] > 2 * window.groups or (taps <= 9 and filters >= 16):
        return True
    # A compiled or exported graph must not come to depend on the input's size.
    return not torch.compiler.is_compiling() and input.numel() * taps <= 2**15


def _kernel_accepts(input: Tensor, scale: Tensor) -> bool:
    return (
        input.is_cpu
        and input.dtype == scale.dtype
        and input.dtype in (torch.float32, torch.float64)
        and not (input.requires_grad and torch.is_grad_enabled())
        and not torch.is_autocast_enabled("cpu")
    )


def conv2d(
    input: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor,
    window: Window,
    binary_input: bool = False,
) -> Tensor:
    """Return `reference.conv2d`. As with torch's, channels come out last if they went in so."""
    traced = torch.jit.is_tracing() or exporting_onnx() or wants_plain_operations()
    if traced or transforms_active():
        return reference.conv2d(input, bits, scale, bias, window, binary_input)
    repays = _repays_counting if binary_input else _repays_tables
    if not (_kernel_accepts(input, scale) and repays(input, bits, window)):
        way = reference if torch.compiler.is_compiling() else unpacked
        return way.conv2d(input, bits, scale, bias, window, binary_input)
    sizes = [*window.kernel, *window.stride, *window.padding, *window.dilation]
    if binary_input:
        contiguous = input.is_contiguous()
        return _operator_of_signs(input, bits, scale, bias, sizes, window.groups, contiguous)
    output = _operator(input, bits, scale, bias, sizes, window.groups)
    return output.contiguous() if input.is_contiguous() else output
