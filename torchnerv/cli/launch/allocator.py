"""Keeps freed memory in the process, which a command owns and a library would not."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # of glibc's malloc.h


def keep_freed_memory() -> None:
    """Tell glibc to keep the memory that is freed.

    By default it hands a step's activations back to the system, and the next step faults them in
    again. That can be a quarter of a small convolutional net's time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 2**25)  # the most that it takes
        mallopt(_TRIM_THRESHOLD, 2**28)
