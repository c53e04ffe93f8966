"""What one call of `fuse` has found, and what the code that it has converted calls."""

from collections.abc import Iterable
from itertools import chain
from threading import get_ident
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakSet

import torch

from torchnerv._compat.modes import saving_with_hooks
from torchnerv.autofuse import iterators
from torchnerv.autofuse.auto import worth
from torchnerv.autofuse.auto.rests import Rests
from torchnerv.autofuse.callees import converted
from torchnerv.autofuse.driver import Driver
from torchnerv.autofuse.records import LoopRecord, Site
from torchnerv.autofuse.syntax.build import Rewritten
from torchnerv.autofuse.syntax.loops import with_drivers
from torchnerv.autofuse.trial.context import ACTIVE
from torchnerv.compiler.frontend.effects.classes import Unwatched
from torchnerv.loops.auto import costs
from torchnerv.utils.operators import RECORDING, wants_plain_operations

_FUNCTIONS = FunctionType, MethodType


class Fusion(Unwatched):
    """The loops of one fused model or function.

    Attributes:
        loops: How each that has been reached has run.
        unread: For the code of each function with a loop that runs as it was loaded, why it does.
        fused_steps: The steps that kernels have run in all.
        called: Those of other calls of `fuse`, whose functions this one's code has called.
    """

    def __init__(self, backend: str) -> None:
        self.backend, self.fused_steps = backend, 0
        self.loops: dict[Site, LoopRecord] = {}
        self.unread: dict[CodeType, str] = {}
        self.called: WeakSet[Fusion] = WeakSet()
        self._rests = Rests()
        self._resting = self._rests.threads
        self._cell, self._convert = CellType(self), self.function

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, (self.backend,)  # for cloudpickle, which copies a fused function's closure

    def function(self, function: FunctionType) -> FunctionType:
        """Return a function that does the same, and whose loops and callees are fused."""
        if RECORDING.recorder is not None:
            return ACTIVE.trial.rewritten(function) if ACTIVE.trial else function
        rewritten = with_drivers(function)
        if type(rewritten) is Rewritten:
            return rewritten.in_place_of(function, self._cell)
        if isinstance(rewritten, str):
            self.unread[function.__code__] = rewritten
        return function

    def callee(self, callee: Any) -> Any:
        """Return what converted code is to call in the place of `callee`."""
        if self._resting and type(callee) in _FUNCTIONS and get_ident() in self._resting:
            return callee
        return converted(callee, self._convert)

    def _start(self, site: Site, iterable: Any) -> tuple[LoopRecord, Any, bool]:
        """Return a loop's record, what it is to iterate over, and whether a kernel may pay."""
        record = self.loops.get(site) or self.loops.setdefault(site, LoopRecord(site))
        record.fused_steps, record.length, record.counter = 0, None, None
        length = iterators.quick_length(iterable)
        if length is not None and self._stays_plain(record, length):
            return record, iterable, False
        if site.cause or type(iterable) not in iterators.KNOWN:
            record.length, record.cause = (
                None,
                site.cause or f"it goes over a {type(iterable).__name__}",
            )
            return record, iterable, False
        iterator = iter(iterators.frames(iterable))
        if (items := iterators.upcoming(iterator)) is None:
            record.length, record.cause = None, "it goes over other things than numbers and tensors"
            return record, iterator, False
        if length is None and self._stays_plain(record, items.count_):
            return record, iterators.rest_of(iterator), False
        return record, iterator, RECORDING.recorder is None and not wants_plain_operations()

    def _stays_plain(self, record: LoopRecord, length: int) -> bool:
        """Whether a loop of that length needs no driver, as is noted in its record then."""
        record.length = length if length < iterators.ENDLESS // 2 else None
        record.cause, memory = "it is too short", record.last_memory
        if length < worth.FEWEST_STEPS:
            return True
        # Whether a step that draws is fused must not depend on earlier runs. No short one is.
        is_alike = memory.fewest_steps and (record.site.is_closed or length <= costs.SHORT)
        if not (is_alike and memory.kinds[0] == torch.is_grad_enabled() and self.backend == "auto"):
            return False
        if saving_with_hooks() or not worth.is_passed_over(memory, length):
            return False
        record.cause = memory.cause
        return True

    def loop(self, site: Site, step: FunctionType, iterable: Any) -> Any:
        """Return what a `for` loop is to iterate over."""
        record, iterator, may_pay = self._start(site, iterable)
        if not may_pay:
            return iterator
        return chain.from_iterable(
            self._rests.around(Driver(self, record, step, iterator).runs(), record)
        )

    def repeat(self, site: Site, step: FunctionType) -> Any:
        """Return what a `while` loop is to iterate over, which is rewritten as a `for` loop."""
        items = self.loop(site, step, counter := iter(range(iterators.ENDLESS)))
        self.loops[site].counter = counter
        return items

    def may_fuse(self, site: Site, iterable: Any) -> bool:
        """Whether a comprehension is to run as a loop, since a kernel may pay for it."""
        if (record := self.loops.get(site)) and not record.is_time_loop:
            return False
        return self._start(site, iterable)[2]

    def note_fused(self, steps: int) -> None:
        """Count a kernel's steps."""
        self.fused_steps += steps
        self._rests.needs += steps


def with_called(fusions: Iterable[Fusion]) -> list[Fusion]:
    """Return each of these once, and then all that they have called."""
    found = [*dict.fromkeys(fusions)]
    for fusion in found:
        found += [other for other in fusion.called if other not in found]
    return found
