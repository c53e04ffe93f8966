"""Compiles a kernel on first use, keeps the machine code on disk, and launches it."""

import ctypes
import hashlib
import inspect
from array import array
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, get_type_hints

import torch
from numba import types

from torchnerv.compiler.backends.cpu.primitives import target, threads
from torchnerv.compiler.backends.cpu.primitives.cache_files import (
    warn_of_no_cache as warn_of_no_cache,
)
from torchnerv.compiler.backends.cpu.primitives.job import encode, numba_type
from torchnerv.compiler.backends.cpu.primitives.numba_cache import cached_cfunc
from torchnerv.compiler.backends.cpu.primitives.vector import OPTIONS

Kernel = Callable[[Any], None]

REALS = {torch.float32: types.float32, torch.float64: types.float64}


@cache
def fingerprint(folder: Path) -> str:
    """Hash what the code of a folder's kernels depends on: the processor and their sources."""
    machine = (target.CPU_NAME, target.FEATURES, target.VECTOR_BYTES, target.TILE_ROWS)
    digest = hashlib.sha256(repr(machine).encode())
    for sources in (Path(__file__).parent, folder, folder.parent):
        for path in sorted(sources.glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@cache
def compiled(function: Callable[..., None], dtype: torch.dtype) -> Any:
    """Return Numba's C function, for the types that the arguments are annotated with."""
    entry, real = FunctionType(function.__code__, function.__globals__), REALS[dtype]
    sources = fingerprint(Path(inspect.getfile(function)).parent)
    # The name goes into the symbols, which must differ between all kernels that a process loads.
    entry.__qualname__ = f"{function.__name__}_{real}_{sources}"
    hints = get_type_hints(function, include_extras=True)
    names = inspect.signature(function).parameters
    signature = types.void(*(numba_type(hints[name], real)[0] for name in names))
    return cached_cfunc(entry, signature, sources, **OPTIONS)


@cache
def _callable(kernel: Kernel, dtype: torch.dtype) -> Callable[[int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled(kernel, dtype).address)


def launch(kernel: Kernel, job: tuple[Any, ...], dtype: torch.dtype, count: int) -> None:
    """Run `kernel(job)` on `count` threads at once, with floats of `dtype`."""
    launch_words(kernel, encode(job), dtype, count)


def launch_words(kernel: Kernel, words: list[int], dtype: torch.dtype, count: int) -> None:
    """`launch` for a job that is already encoded."""
    memory = array("q", words)
    memory.append(0)  # the counter of `take_number`
    threads.run(_callable(kernel, dtype), memory.buffer_info()[0], count)
