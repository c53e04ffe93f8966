"""Chooses how a packed convolution runs, and makes the kernel an operator."""

import torch
from torch import Tensor

from torchnerv._compat.modes import transforms_active
from torchnerv.ops.binary import reference, unpacked
from torchnerv.ops.binary.reference import Window
from torchnerv.utils.operators import define, exporting_onnx, wants_plain_operations

# With AVX-512, torch's own convolution is harder to beat.
_LEAST_FILTERS = 128 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 64


def _window(sizes: list[int], groups: int) -> Window:
    kernel, stride, padding, dilation = zip(sizes[::2], sizes[1::2], strict=True)
    return Window(kernel, stride, padding, dilation, groups)


def _kernel(
    input: Tensor, bits: Tensor, scale: Tensor, bias: Tensor, sizes: list[int], groups: int
) -> Tensor:
    from torchnerv.ops.binary.cpu.launch import conv2d

    return conv2d(input, bits, scale, bias, _window(sizes, groups))


def _fake(
    input: Tensor, bits: Tensor, scale: Tensor, bias: Tensor, sizes: list[int], groups: int
) -> Tensor:
    size = _window(sizes, groups).output_size((input.shape[2], input.shape[3]))
    return input.new_empty(input.shape[0], *size, len(scale)).permute(0, 3, 1, 2)


_operator = define("packed_conv2d", _kernel, _fake)


def _repays_tables(input: Tensor, bits: Tensor, window: Window) -> bool:
    """Whether a group has enough filters to share the cost of the kernel's tables.

    For few pixels fewer will do, since unpacking the weights would then cost more.
    """
    filters, pixels = bits.shape[1] // window.groups, input.numel() // input.shape[1]
    return bits.shape[0] > 1 and (filters >= _LEAST_FILTERS or (filters >= 32 and pixels <= 128))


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
    if traced or transforms_active() or binary_input:
        return reference.conv2d(input, bits, scale, bias, window, binary_input)
    if not (_kernel_accepts(input, scale) and _repays_tables(input, bits, window)):
        way = reference if torch.compiler.is_compiling() else unpacked
        return way.conv2d(input, bits, scale, bias, window)
    sizes = [*window.kernel, *window.stride, *window.padding, *window.dilation]
    output = _operator(input, bits, scale, bias, sizes, window.groups)
    return output.contiguous() if input.is_contiguous() else output
