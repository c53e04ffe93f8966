"""Keeps Ctrl-C from cutting short some work that must be finished."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Within it, a first Ctrl-C waits for the end. A second one acts at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    waiting: list[Any] = []

    def wait(*arguments: Any) -> None:
        signal.signal(signal.SIGINT, handler)
        waiting.extend(arguments)

    signal.signal(signal.SIGINT, wait)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if waiting:
            handler(*waiting)
