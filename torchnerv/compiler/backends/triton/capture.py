"""Captures CUDA graphs of which any may be dropped while the others are still replayed.

A graph holds the address of the cuBLAS workspace of the stream on which it was captured. torch
frees that workspace when any graph from that stream is dropped, and `torch.compile` frees those of
all streams. So the workspace must lie where nothing else can get it: in the graphs' memory pool.
For that, cuBLAS is only ever called on that stream during a capture, and its graphs share a pool.
"""

import threading
from collections.abc import Callable
from functools import cache

import torch

from torchnerv.utils.garbage import CollectionPaused

_PRIORITY = -2
"""torch hands out 32 streams of each priority in turn. Nearly all programs ask for 0 or -1."""

_FIRST_GRAPHS: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}
"""Of each stream. They are kept since a pool lasts only as long as one of its graphs."""

_LOCK = threading.Lock()


@cache
def _capture_stream(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """Return one for each stream, since graphs that run at once must not share a workspace."""
    return torch.cuda.Stream(stream.device, priority=_PRIORITY)


def captured(
    device: torch.device, warm_up: Callable[[], None], work: Callable[[], None]
) -> torch.cuda.CUDAGraph:
    """Return a graph of the work, to be replayed on the current stream.

    Unlike `torch.cuda.graph`, this does not wait for the device. No tensor that the work makes may
    outlive it, since the next graph may use the same memory.
    """
    warm_up()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
    with _LOCK, CollectionPaused():  # CUDA lets no old graph be destroyed during a capture
        side = _capture_stream(stream)
        first = _FIRST_GRAPHS.get(side)
        side.wait_stream(stream)
        with torch.cuda.stream(side):
            graph.capture_begin(first.pool() if first else None, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
                _FIRST_GRAPHS.setdefault(side, graph)
        stream.wait_stream(side)
    return graph
