"""Compiles a kernel on first use, keeps the machine code on disk, and launches it."""

import ctypes
import hashlib
import inspect
import warnings
from array import array
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, get_type_hints

import torch
from numba import cfunc, types

from torchnerv.ops.cpu import target, threads
from torchnerv.ops.cpu.job import encode, numba_type
from torchnerv.ops.cpu.vector import OPTIONS

Kernel = Callable[[Any], None]

REALS = {torch.float32: types.float32, torch.float64: types.float64}


@cache
def fingerprint(folder: Path) -> str:
    """All that the code of a folder's kernels depends on. Numba watches only their own file."""
    machine = (target.CPU_NAME, target.FEATURES, target.VECTOR_BYTES, target.TILE_ROWS)
    digest = hashlib.sha256(repr(machine).encode())
    for sources in (Path(__file__).parent, folder, folder.parent):
        for path in sorted(sources.glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def warn_of_no_cache(error: Exception, variable: str) -> None:
    warnings.warn(
        f"torchnerv cannot keep its compiled kernels, so each process compiles them ({error}). "
        f"Set {variable} to a writable folder.",
        stacklevel=1,
    )


@cache
def compiled(function: Callable[..., None], dtype: torch.dtype) -> Any:
    """Numba's C function, for the types that the arguments are annotated with."""
    entry, real = FunctionType(function.__code__, function.__globals__), REALS[dtype]
    # The name picks the cache file, so that processes compiling different kernels never share one.
    folder = Path(inspect.getfile(function)).parent
    entry.__qualname__ = f"{function.__name__}_{real}_{fingerprint(folder)}"
    hints = get_type_hints(function, include_extras=True)
    names = inspect.signature(function).parameters
    signature = types.void(*(numba_type(hints[name], real)[0] for name in names))
    try:
        return cfunc(signature, cache=True, **OPTIONS)(entry)
    except (RuntimeError, OSError) as error:
        code = cfunc(signature, **OPTIONS)(entry)
        warn_of_no_cache(error, "NUMBA_CACHE_DIR")
        return code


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
