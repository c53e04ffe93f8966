"""Lets a loop that stays plain call functions as they were loaded, which is a *rest*.

Converting a callee takes a microsecond, which adds up in a step with thousands of small calls. It
is of no use if the loop's earlier runs have met nothing in those that needs converted code.
"""

from collections.abc import Iterator
from threading import get_ident
from typing import Any

from torchnerv._compat.modes import may_be_checkpointed
from torchnerv.autofuse.records import LoopRecord
from torchnerv.autofuse.subclasses import Corrections


class Rests:
    """What the loops of one fused model share to that end.

    Attributes:
        threads: Those on which a loop is resting.
        needs: A count of the long loops that have run, and of the steps of kernels.
    """

    def __init__(self) -> None:
        self.threads, self.needs = set[int](), 0

    def around(self, runs: Iterator[Any], record: LoopRecord) -> Iterator[Any]:
        """Yield a driver's runs of items, and either rest or learn whether later runs may."""
        memory, thread = record.last_memory, get_ident()
        self.needs += record.length is not None and memory.is_time_loop
        is_plain = memory.passed and memory.is_time_loop and not record.needs_callees
        if rests := is_plain and thread not in self.threads and not may_be_checkpointed():
            self.threads.add(thread)
        before = self.needs + Corrections.count
        try:
            yield from runs
        finally:
            if rests:
                self.threads.discard(thread)
            record.needs_callees |= self.needs + Corrections.count - before > record.fused_steps
