"""A thread that stays one fill ahead of the consumer."""

import ctypes
import os
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event

import torch
from torch import Tensor

from torchnerv.data.buffers.store import Store

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@dataclass(frozen=True)
class Fill:
    """`batches` batches of an epoch from number `first` on, and whether they are its `last`."""

    store: Store
    first: int
    batches: int
    last: bool
    whole: bool = False  # it has all the rows of its rank
    plan: tuple[Tensor, ...] = ()


Fills = Generator[Fill, None, None]


def _stay_out_of_captures() -> None:
    """Let this thread allocate while another captures a CUDA graph, without spoiling the capture.

    `torch.cuda.graph` forbids that to every thread that has not opted out, and torch has no Python
    function for opting out.
    """
    if torch.version.cuda:  # and not ROCm
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        driver.cuThreadExchangeStreamCaptureMode(ctypes.pointer(ctypes.c_int(_RELAXED)))


def _next_fill(
    fills: Fills, gpu: torch.device | None, stream: torch.cuda.Stream | None
) -> Fill | None:
    if gpu is not None:  # a new thread's is 0, where its first pinned memory would open a context
        torch.cuda.set_device(gpu)
    if stream is not None:
        _stay_out_of_captures()
        torch.cuda.set_stream(stream)
    return next(fills, None)


def read_ahead(read: Callable[[Event], Fills], device: torch.device | None = None) -> Fills:
    """The fills of `read`, which runs on one other thread and should give up at the event.

    It starts on a fill when the consumer asks for the one before, so two stores are enough. The
    thread has ended when the last fill is handed out, when an error is, and when this is closed.
    It takes the consumer's CUDA stream, on `device` if that is a GPU, so what a reader computes
    there is ordered with the consumer's work.
    """
    fills, stream = read(stop := Event()), None
    gpu = device if device is not None and device.type == "cuda" else None

    def start() -> Future[Fill | None]:
        nonlocal stream
        if torch.cuda.is_initialized():
            before, stream = stream, torch.cuda.current_stream(gpu)
            if before is not None and before != stream:
                stream.wait_stream(before)
        return thread.submit(_next_fill, fills, gpu, stream)

    with ThreadPoolExecutor(1, "torchnerv-read-ahead") as thread:
        try:
            coming = start()
            while (fill := coming.result()) and not fill.last:
                coming = start()
                yield fill
        finally:
            stop.set()
    fills.close()
    if fill:
        yield fill
