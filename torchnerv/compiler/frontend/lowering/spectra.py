"""The entries for `rfft` and its result, in a loop that cannot leave them to torch.

A complex value is a `complex` of two real ones, or a move of such a value. Each entry takes those
apart again, so no complex value is left in the loop. Its gradients are not torch's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchnerv.compiler.frontend.lowering import formulas as f
from torchnerv.compiler.frontend.lowering.rows import Rows
from torchnerv.compiler.frontend.lowering.site import Entry, Site, each
from torchnerv.compiler.frontend.recording.events import Operator
from torchnerv.compiler.ir.values import (
    Value,
    apply,
    concat,
    equal,
    index,
    inverse_order,
    make,
    where,
    zeros,
)
from torchnerv.compiler.ir.windows import split
from torchnerv.compiler.unsupported import Unsupported

Parts = tuple[Value, Value]
"""The real and the imaginary part."""


def _joined(real: Value, imaginary: Value) -> Value:
    return make("complex", (real, imaginary), real.shape, real.dtype.to_complex())


def _parts(value: Value) -> Parts:
    if value.op == "complex":
        return value.args[0], value.args[1]
    if value.op == "detach":
        return _parts(value.args[0])
    if not value.dtype.is_complex or value.op in ("cast", "concat"):
        raise f.NoFusedForm
    real, imaginary = _parts(value.args[0])
    return (
        make(value.op, (real,), value.shape, real.dtype, value.attr),
        make(value.op, (imaginary,), value.shape, real.dtype, value.attr),
    )


def _turned(real: Value, imaginary: Value, axis: int, half_turn: int) -> Parts:
    """Multiply the element k along an axis by `exp(-i pi k / half_turn)`."""
    angle = index(real.shape, axis).cast(torch.float64) * (-math.pi / half_turn)
    cos, sin = (apply(name, angle).cast(real.dtype) for name in ("cos", "sin"))
    return real * cos - imaginary * sin, real * sin + imaginary * cos


def _fft(real: Value, imaginary: Value) -> Parts:
    """Transform the rows of a matrix by Stockham's algorithm, which needs no reordering.

    Between two stages, `[row, k, j]` is frequency k of the samples j, j + width, and so on.
    """
    shape, width = real.shape, real.shape[1]
    parts = [split(part, 1, 1, width) for part in (real, imaginary)]
    while width := width // 2:
        even, (a, b) = ([x.slice(2, at, at + width) for x in parts] for at in (0, width))
        odd = _turned(a, b, 1, a.shape[1]) if a.shape[1] > 1 else (a, b)
        parts = [concat([x + y, x - y], 1) for x, y in zip(even, odd, strict=True)]
    return parts[0].reshape(shape), parts[1].reshape(shape)


def _real_fft(x: Value) -> Parts:
    """Transform real rows, as complex ones of half the length."""
    rows, half = x.shape[0], x.shape[1] // 2
    if not half:
        return x, zeros(x.shape, x.dtype)
    pairs = split(x, 1, half, 2)
    packed = _fft(*(pairs.slice(2, k, k + 1).reshape((rows, half)) for k in (0, 1)))
    a, b = (concat([part, part.slice(1, 0, 1)], 1) for part in packed)
    odd = _turned((b + b.flip(1)) * 0.5, (a.flip(1) - a) * 0.5, 1, half)
    is_real = equal(index(a.shape, 1), half)  # where rounding has left a trace of sin(pi)
    return (a + a.flip(1)) * 0.5 + odd[0], where(is_real, 0, (b - b.flip(1)) * 0.5 + odd[1])


def _rfft(_: Site, x: Rows, dim: Sequence[int], normalization: int, onesided: bool) -> Rows:
    size = x.shape[dim[0]]
    if len(dim) > 1 or not onesided:
        raise Unsupported("takes another FFT than rfft along one axis")
    if size & (size - 1):
        cure = f"Pad them, as with n={1 << size.bit_length()}"
        raise Unsupported(f"takes an FFT of {size} samples, which is no power of two", cure)
    order = [*(axis for axis in range(x.rank) if axis != x.axis(dim[0])), *x.own_axes(dim)]
    last = x.value.transpose(order)
    parts = _real_fft(last.reshape((last.size // size, size)))
    real, imaginary = (
        (part * size ** (-normalization / 2) if normalization else part)
        .reshape((*last.shape[:-1], size // 2 + 1))
        .transpose(inverse_order(order))
        for part in parts
    )
    return x.like(_joined(real, imaginary))


def _of_parts(formula: Callable[[Value, Value], Value]) -> Entry:
    return lambda _, x: x.like(formula(*_parts(x.value)))


def _side_by_side(*parts: Value) -> Value:
    return concat([part.reshape((*part.shape, 1)) for part in parts], len(parts[0].shape))


def _scaled(operation: str) -> Entry:
    """Return the entry for a product or a quotient of a spectrum and something real."""

    def entry(site: Site, x: Any, factor: Any) -> Rows:
        if operation == "mul" and not x.dtype.is_complex:
            x, factor = factor, x
        if not isinstance(x, Rows) or (isinstance(factor, Rows) and factor.dtype.is_complex):
            raise f.NoFusedForm
        real = site._replace(dtype=site.dtype.to_real())
        a, b = (
            real.map(lambda *own: apply(operation, *own), *map(real.tensor, (x.like(part), factor)))
            for part in _parts(x.value)
        )
        return a.like(_joined(a.value, b.value))

    return entry


_ENTRIES: dict[str, Entry] = {
    "_fft_r2c": _rfft,
    "abs": _of_parts(f.hypot),
    "angle": _of_parts(lambda real, imaginary: f.atan2(imaginary, real)),
    "view_as_real": _of_parts(_side_by_side),
    **each(_of_parts(_joined), "clone"),
    **{name: _scaled(name) for name in ("mul", "div")},
}
"""All that a step may do to complex numbers, besides taking views."""


def write_refusal() -> Unsupported:
    return Unsupported("writes to a spectrum in place", "Multiply it by a mask, or clone its part")


def entry_for(operator: Operator) -> Entry:
    """Return the entry for an operation on complex numbers, or raise `Unsupported`."""
    if operator.writes:
        raise write_refusal()
    if operator.pure not in _ENTRIES:
        cure = "Take the abs(), or the real and imag, of an rfft first"
        raise Unsupported("has work on complex numbers that cannot be exported", cure)
    return _ENTRIES[operator.pure]
