"""Routines: functions that are compiled once for each dtype, and that all kernels then call."""

import inspect
from collections.abc import Callable
from pathlib import Path

import torch

from torchnerv.compiler.backends.cpu.primitives import machine_code
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    I64,
    VOID,
    Int,
    Integer,
    builder,
    call,
    stack_slot,
)
from torchnerv.compiler.backends.cpu.primitives.views import View, Words


class Routine:
    """Decorates a function of matrices and integers, which are annotated as `View` and `Int`.

    The first argument is a matrix, and the others have its dtype. A call writes a call, and
    `link` writes the body.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body

    def _key(self, dtype: torch.dtype) -> str:
        sources = machine_code.fingerprint(Path(inspect.getfile(self._body)).parent)
        return f"{self._body.__name__} {dtype} {sources}"

    def __call__(self, first: View, *rest: "View | Integer") -> None:
        words: list[Int] = []
        for arg in (first, *rest):
            words += (
                (arg.address, *arg.shape, *arg.strides) if isinstance(arg, View) else [Int(arg)]
            )
        memory = stack_slot(I64, len(words))
        for position, word in enumerate(words):
            builder().store(word.value, builder().gep(memory, [I64(position)]))
        call(machine_code.symbol(self._key(first.dtype)), VOID, memory)

    def link(self, dtype: torch.dtype) -> None:
        """Compile or load it. That must come before the loading of any code that calls it."""

        def emit(address: Int) -> None:
            word = Words(address).integer
            self._body(
                *(
                    View(word(), dtype, (word(), word()), (word(), word()))
                    if parameter.annotation is View
                    else word()
                    for parameter in inspect.signature(self._body).parameters.values()
                )
            )

        machine_code.native_function(self._key(dtype), emit)
