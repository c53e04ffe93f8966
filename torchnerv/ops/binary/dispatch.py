"""Chooses how a packed convolution runs, and makes the kernels operators."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.modes import in_function_mode, transforms_active
from torchnerv.ops.binary import reference, unpacked
from torchnerv.ops.binary.reference import Window
from torchnerv.utils.operators import (
    LIBRARY,
    define,
    exporting_onnx,
    recomputed_gradients,
    recording,
    wants_plain_operations,
)
from torchnerv.utils.transfer import is_eager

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


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.window = _window(*inputs[4:6])


def _gradients_of_signs(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    def convolve(input: Tensor, bits: Tensor, scale: Tensor, bias: Tensor) -> list[Tensor]:
        return [reference.conv2d(input, bits, scale, bias, ctx.window, binary_input=True)]

    needs = ctx.needs_input_grad[:4]
    return *recomputed_gradients(convolve, ctx.saved_tensors, needs, [cotangent]), None, None, None


_operator = define("packed_conv2d", _kernel, _fake)
_operator_of_signs = define("packed_conv2d_of_signs", _kernel_of_signs, _fake_of_signs)
torch.library.register_autograd(
    _operator_of_signs, _gradients_of_signs, setup_context=_keep_arguments, lib=LIBRARY
)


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
        and not torch.is_autocast_enabled("cpu")
    )


def _needs_no_operator(tensors: tuple[Tensor, ...]) -> bool:
    """Whether the kernel may be called at once, which halves the time of a small layer."""
    return is_eager(tensors) and not (in_function_mode() or tensors[0].is_neg())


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
    tensors = input, bits, scale, bias
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if binary_input:
        # A loop whose step had the operator could not be fused.
        repays = not recording() and _repays_counting(input, bits, window)
    else:
        repays = not needs_gradient and _repays_tables(input, bits, window)
    if not (repays and _kernel_accepts(input, scale)):
        way = reference if torch.compiler.is_compiling() else unpacked
        return way.conv2d(*tensors, window, binary_input)
    contiguous = not reference.has_channels_last(input)
    if binary_input and not needs_gradient and _needs_no_operator(tensors):
        return _launch()(*tensors, window, True, contiguous)
    sizes = [*window.kernel, *window.stride, *window.padding, *window.dilation]
    if binary_input:
        return _operator_of_signs(*tensors, sizes, window.groups, contiguous)
    output = _operator(*tensors, sizes, window.groups)
    return output.contiguous() if contiguous else output
