"""Turns a function of integers and NumPy arrays into machine code, with the CPU's primitives."""

import math
from array import array
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchnerv.compiler.backends.cpu.primitives.machine_code import (
    Native,
    fingerprint,
    native_function,
)
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    I64,
    Int,
    Integer,
    builder,
    loop,
    stack_slot,
)
from torchnerv.compiler.backends.cpu.primitives.vectors import store_number
from torchnerv.compiler.backends.cpu.primitives.views import View, Words
from torchnerv.models import go_points


class Integers:
    """An array, as compiled code sees it."""

    def __init__(self, view: View) -> None:
        self._view, self.length = view, view.shape[0]

    def __getitem__(self, index: Any) -> Int:
        return self._view[index].item()

    def __setitem__(self, index: Any, value: Integer) -> None:
        self._view[index] = value

    def row(self, number: Integer) -> "Integers":
        return Integers(self._view[number])


def empty(*shape: int) -> Integers:
    """Return an array on the stack."""
    address = Int(builder().ptrtoint(stack_slot(I64, math.prod(shape)), I64))
    strides = [8 * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return Integers(View(address, torch.int64, shape, strides))


def full(length: int, value: int) -> Integers:
    filled = empty(length)
    for position in loop(length):
        filled[position] = value
    return filled


def compiled(write: Callable[..., Int | None]) -> Callable[..., int]:
    """Decorate a function that writes code, given `Integers` for arrays and `Int`s for numbers."""

    @cache
    def function(*kinds: tuple[np.dtype, int] | None) -> Native:
        def emit(address: Int) -> None:
            words = Words(address)
            result = words.address_of_next()
            args = [
                Integers(words.view(getattr(torch, kind[0].name), kind[1]))
                if kind
                else words.integer()
                for kind in kinds
            ]
            if (returned := write(*args)) is not None:
                store_number(result, returned.value)

        sources = fingerprint(Path(__file__).parent), Path(go_points.__file__).read_bytes()
        return native_function(f"{write.__name__} {kinds} {sources}", emit)

    @wraps(write)
    def call(*args: np.ndarray | int) -> int:
        words, kinds = array("q", [0]), list[tuple[np.dtype, int] | None]()
        for arg in args:
            if isinstance(arg, np.ndarray):
                words.extend(
                    (arg.ctypes.data, *arg.shape, *(n // arg.itemsize for n in arg.strides))
                )
                kinds.append((arg.dtype, arg.ndim))
            else:
                words.append(arg)
                kinds.append(None)
        function(*kinds)(words.buffer_info()[0])
        return words[0]

    return call
