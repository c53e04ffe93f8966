"""Memory for kernels: large results on huge pages, and a block of scratch memory that is kept."""

import ctypes
import mmap
import threading
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SMALL, _MOST_KEPT = 1 << 18, 1 << 25  # bytes
_HUGE_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_libc = None if _HUGE_ADVICE is None else ctypes.CDLL(None)
_CPU = torch.device("cpu")


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.empty`, on huge pages if large: faulting in small ones can cost a third of a call."""
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    if _libc is not None and tensor.nbytes >= 2 * _HUGE_PAGE:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(
            ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(length), _HUGE_ADVICE
        )
    return tensor


@cache
def keep_freed_memory() -> None:
    """Have glibc keep the memory that a call frees, so that the next need not fault it in again.

    It returns memory to the system once twice its largest freed block is unused, and counts blocks
    of under 32 MiB. So this frees one, as any program with a tensor of that size does.
    """
    if _libc is not None:
        _libc.malloc.restype = ctypes.c_void_p
        _libc.free(ctypes.c_void_p(_libc.malloc(ctypes.c_size_t(_MOST_KEPT - _HUGE_PAGE))))


class _Kept(threading.local):
    block: Tensor | None = None
    free_bytes = -1  # its size, unless it is in use


_KEPT = _Kept()


def borrow(size: int) -> Tensor:
    """Return so many bytes or more, which nothing else uses until `give_back` is called on them.

    A block of modest size is kept. Fresh memory would be faulted in on each call, in small pages
    that make poor use of the cache.
    """
    if size > _MOST_KEPT:
        return empty((size,), torch.uint8)
    if size > _KEPT.free_bytes:
        if size <= _SMALL:
            _KEPT.block = empty((_SMALL,), torch.uint8)
        else:
            whole = empty((size + 2 * _HUGE_PAGE,), torch.uint8)
            _KEPT.block = whole[-whole.data_ptr() % _HUGE_PAGE :]
    _KEPT.free_bytes = -1
    return _KEPT.block  # type: ignore[return-value]


def give_back(block: Tensor) -> None:
    """Let this thread's next kernel use a block. A signal's handler may run one before that."""
    if block is _KEPT.block:
        _KEPT.free_bytes = block.numel()
