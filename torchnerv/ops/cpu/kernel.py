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
from torchnerv.ops.cpu.job import Job, encode
from torchnerv.ops.cpu.vector import OPTIONS

Kernel = Callable[[Any], None]

_REALS = {torch.float32: types.float32, torch.float64: types.float64}


def _fingerprint(kernel: Kernel) -> str:
    """All that the machine code depends on. Numba's cache watches only the kernel's own file."""
    machine = (target.CPU_NAME, target.FEATURES, target.VECTOR_BYTES, target.TILE_ROWS)
    digest = hashlib.sha256(repr(machine).encode())
    own = Path(inspect.getfile(kernel)).parent
    for folder in (Path(__file__).parent, own, own.parent):
        for path in sorted(folder.glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@cache
def _compiled(kernel: Kernel, dtype: torch.dtype) -> tuple[Callable[[int], None], Any]:
    """The kernel as a C function, and the object that keeps its code alive."""
    entry = FunctionType(kernel.__code__, kernel.__globals__)
    # The name picks the cache file, so that processes compiling different kernels never share one.
    entry.__qualname__ = f"{kernel.__name__}_{_REALS[dtype]}_{_fingerprint(kernel)}"
    signature = types.void(Job(get_type_hints(kernel)["job"], _REALS[dtype]))
    try:
        code = cfunc(signature, cache=True, **OPTIONS)(entry)
    except (RuntimeError, OSError) as error:
        code = cfunc(signature, **OPTIONS)(entry)
        warnings.warn(
            f"torchnerv cannot keep its compiled kernels, so each process compiles them ({error}). "
            "Set NUMBA_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address), code


def launch(kernel: Kernel, job: tuple[Any, ...], dtype: torch.dtype, count: int) -> None:
    """Run `kernel(job)` on `count` threads at once, with floats of `dtype`."""
    launch_words(kernel, encode(job), dtype, count)


def launch_words(kernel: Kernel, words: list[int], dtype: torch.dtype, count: int) -> None:
    """`launch` for a job that is already encoded."""
    memory = array("q", words)
    memory.append(0)  # the counter of `take_number`
    threads.run(_compiled(kernel, dtype)[0], memory.buffer_info()[0], count)
