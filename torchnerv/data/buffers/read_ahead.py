"""A thread that stays one fill ahead of the consumer."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event

import torch
from torch import Tensor

from torchnerv.data.buffers.store import Store


@dataclass(frozen=True)
class Fill:
    """`batches` batches of an epoch from number `first` on, and whether they are its `last`."""

    store: Store
    first: int
    batches: int
    last: bool
    whole: bool = False  # it has all the rows of its rank
    plan: tuple[Tensor, ...] = ()
    one_block: bool = False  # it is full, and all its rows come from the same block


Fills = Generator[Fill, None, None]


def _enter(device: torch.device | None) -> None:
    """A new thread's current GPU is 0, where its first pinned memory would open a context."""
    if device is not None and device.type == "cuda":
        torch.cuda.set_device(device)


def read_ahead(read: Callable[[Event], Fills], device: torch.device | None = None) -> Fills:
    """The fills of `read`, which runs on one other thread and should give up at the event.

    It starts on a fill when the consumer asks for the one before, so two stores are enough. The
    thread has ended when the last fill is handed out, when an error is, and when this is closed.
    It touches no GPU but `device`.
    """
    fills = read(stop := Event())
    with ThreadPoolExecutor(1, "torchnerv-read-ahead", _enter, (device,)) as thread:
        try:
            coming = thread.submit(next, fills, None)
            while (fill := coming.result()) and not fill.last:
                coming = thread.submit(next, fills, None)
                yield fill
        finally:
            stop.set()
    fills.close()
    if fill:
        yield fill
