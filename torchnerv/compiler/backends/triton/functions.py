"""What a generated kernel may call, besides Triton's own language."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class _OnTheHost:
    """Has the functions of NVIDIA's `libdevice`, which Triton's interpreter lacks."""

    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        function = getattr(torch, {"rint": "round", "sqrt_rn": "sqrt"}.get(name, name))

        def call(*args: Any) -> tl.tensor:
            args = tl.broadcast(*args) if len(args) > 1 else args
            data = function(*(torch.from_numpy(x.handle.data.copy()) for x in args)).numpy()
            return tl.tensor(dataclasses.replace(args[0].handle, data=data), args[0].type)

        return call


library = _OnTheHost() if INTERPRETED else libdevice


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest number of half precision."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter would cut the bits off
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        y = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    else:
        y = x.to(dtype).to(tl.float32)
    return y


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Divide with correct rounding, which Triton's operator lacks in float32."""
    if a.dtype == tl.float32:  # noqa: SIM108 (only a statement is decided when it is compiled)
        quotient = tl.div_rn(a, b)
    else:
        quotient = a / b
    return quotient


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return divide(tl.full([], 1, x.dtype), 1 + library.exp(-x))


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    b = tl.where(b == 0, 1, b)
    return a // b - ((a % b != 0) & ((a < 0) != (b < 0))).to(a.dtype)


@triton.jit
def largest(x: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr) -> tl.tensor:
    """Return the maximum of floats along an axis. Unlike Triton's own, it passes NaN on."""
    faulty = tl.max((x != x).to(tl.int32), axis, keep_dims=keep_dims) > 0
    return tl.where(faulty, float("nan"), tl.max(x, axis, keep_dims=keep_dims))


@triton.jit
def add_to(address: tl.tensor, x: tl.tensor, mask: tl.tensor, zeros: tl.tensor) -> None:
    """Add atomically, in the shape of `zeros`. The interpreter misreads what is only broadcast."""
    tl.atomic_add(address + zeros, x + zeros.to(x.dtype), mask & (zeros == 0), sem="relaxed")


@triton.jit
def to_tf32(x: tl.tensor) -> tl.tensor:
    """Round float32 to the nearest TF32. The matrix units would cut it off, towards zero."""
    bits = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def dot(a: tl.tensor, w: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return `total + a @ w`, with `a` rounded to the type of `w`, or both to TF32."""
    a = a.to(w.dtype)
    if PRECISION == "tf32":
        a, w = to_tf32(a), to_tf32(w)
    if INTERPRETED:  # the interpreter would multiply the bits of a bfloat16 as an integer
        a, w = a.to(total.dtype), w.to(total.dtype)
    elif w.dtype == tl.float64:  # which does not compile if Triton sees a boolean lead to it
        a = tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [a], tl.float64, False, 1)
    return tl.dot(a, w, total, input_precision=PRECISION, out_dtype=total.dtype)
