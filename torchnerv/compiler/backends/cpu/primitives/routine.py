"""Routines: functions that kernels call by symbol, so that they are compiled once for all of them.

A `jit` function is optimised anew in every kernel that uses it, which for the tile takes seconds.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import llvmlite.binding
import torch
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from torchnerv.compiler.backends.cpu.primitives import kernel
from torchnerv.compiler.backends.cpu.primitives.vector import call

Function = TypeVar("Function", bound=Callable[..., None])

_ROUTINES: list[Callable[..., None]] = []


def symbol(function: Callable[..., None], real: types.Float) -> str:
    return f"{function.__module__}.{function.__name__}.{real}"


def routine(function: Function) -> Function:
    """Its arguments are annotated like a job's fields, and the first has the kernel's floats."""
    _ROUTINES.append(function)

    class Typing(AbstractTemplate):
        key = function

        def generic(self, args: Any, kwargs: Any) -> Any:
            numbers = (types.Integer, types.Boolean)
            return types.void(*(types.int64 if isinstance(a, numbers) else a for a in args))

    infer_global(function, types.Function(Typing))

    @lower_builtin(function, types.VarArg(types.Any))
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        call(builder, symbol(function, signature.args[0].dtype), ir.VoidType(), *args)

    return function


@cache
def _link(function: Callable[..., None], dtype: torch.dtype) -> None:
    address = kernel.compiled(function, dtype).address
    llvmlite.binding.add_symbol(symbol(function, kernel.REALS[dtype]), address)


def link(dtype: torch.dtype) -> None:
    """Compile or load all routines. Call this before the first launch of a kernel that uses one."""
    for function in _ROUTINES:
        _link(function, dtype)
