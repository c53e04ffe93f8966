"""What is known of a loop from its source, and what is remembered of its runs."""

import gc
import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import nn

from torchnerv.autofuse.auto.rationing import Rations
from torchnerv.loops.auto.history import marks_of
from torchnerv.utils.recent import Recent


@dataclass(frozen=True, eq=False)
class Site:
    """A loop in the source.

    Attributes:
        cause: Why it is never fused, if its syntax shows that.
        may_end: Whether it is a `while` loop, or has a `break` or a `return`.
        has_test: Whether it is a `while` loop whose condition can be false.
        may_be_caught: Whether its function may go on after an exception in it.
        is_closed: Whether it calls only compiled functions that draw nothing, so that each of its
            runs is like the last, whatever objects it has.
        lists: The variables whose lists it may extend with entries that are made only when they
            are needed. With each is whether the function does no more than to stack that list.
        logs: Likewise those with a dict or a list of lists, which the function only stacks.
    """

    file: str
    line: int
    function: str
    cause: str | None = None
    may_end: bool = False
    may_be_caught: bool = False
    is_closed: bool = False
    lists: dict[str, bool] = field(default_factory=dict)
    logs: frozenset[str] = frozenset()
    has_test: bool = False


class Reuse:
    """Tells whether a loop's proofs get reused, which they do not if its length keeps changing."""

    _MOST_UNUSED, _HITS_FOR_ONE, _RETRY = 4, 4, 16

    def __init__(self) -> None:
        self._unused, self._passed = 0.0, 0

    @property
    def is_likely(self) -> bool:
        return self._unused < self._MOST_UNUSED

    def note_hit(self) -> None:
        self._unused = max(self._unused - 1 / self._HITS_FOR_ONE, 0)

    def is_worth_keeping(self) -> bool:
        """Count a new proof, and return whether to keep it."""
        was_likely, self._passed = self.is_likely, self._passed + 1
        self._unused = min(self._unused + 1, self._MOST_UNUSED)
        return was_likely or not self._passed % self._RETRY


@dataclass
class Memory:
    """What earlier runs of a loop have shown, with like objects in its variables.

    Attributes:
        hints: For each turn of a kernel in one run, those of its trial.
        proofs: Those that are kept, each with its estimate, and `reuse`: how often they serve.
        rations: The sizes for which it has had kernels.
        reached: How far the first kernel has come in each of the last runs.
        period: How many steps its trials and kernels take as one.
        unsteady_steps: How many ran plainly after the first, before a trial succeeded.
        fewest_steps: The length below which the last run suggests that no trial is made.
        passed: The steps that have run without a trial since then.
        retries: How often it has been tried again in vain, after each of which it waits longer.
        draws: Whether the loop has drawn from one of torch's generators.
        has_launched: Whether a kernel has run for it.
        modules, kinds: Those in its variables, and the gradient mode with their classes.
        is_time_loop: False if the last trial has found that it goes over something else.
    """

    hints: dict[int, Any] = field(default_factory=dict)
    proofs: Recent[Hashable, list[Any]] = field(default_factory=lambda: Recent(32))
    reuse: Reuse = field(default_factory=Reuse)
    rations: Rations = field(default_factory=Rations)
    reached: deque[int] = field(default_factory=lambda: deque(maxlen=4))
    period: int = 1
    unsteady_steps: int = 0
    fewest_steps: float = 0
    cause: str = ""
    passed: int = 0
    retries: int = 0
    draws: bool = False
    has_launched: bool = False
    modules: tuple[weakref.ref[nn.Module], ...] = ()
    kinds: tuple[Any, ...] = (None,)
    is_time_loop: bool = True


@dataclass
class LoopRecord:
    """How a loop has run the last time.

    Attributes:
        length: The number of its items, if that was known at its start.
        counter: For a `while` loop, the iterator that has counted its steps.
        cause: Why it was plain, or why not all of it was fused.
        is_time_loop: False if it has turned out to go over something else, such as layers.
        inner_loops: The file and the line of each loop that its kernels have within their steps.
        needs_callees: Whether any run has gained, or might have, by converting what it calls.
    """

    site: Site
    length: int | None = None
    counter: Any = None
    fused_steps: int = 0
    cause: str = ""
    is_time_loop: bool = True
    inner_loops: set[tuple[str, int]] = field(default_factory=set)
    memories: Recent[Hashable, Memory] = field(default_factory=lambda: Recent(64))
    last_memory: Memory = field(default_factory=Memory)
    needs_callees: bool = False

    def memory_of(self, step: FunctionType) -> Memory:
        """Return what is remembered of runs with the objects that a step names.

        A module that is built at each call inherits that from the one whose place it takes. Any
        other starts with the hints of the last of its class.
        """
        if memory := self.memories.get(key := (torch.is_grad_enabled(), *marks_of(step))):
            self.last_memory = memory
            return memory
        modules = [x for x in gc.get_referents(*step.__closure__ or ()) if isinstance(x, nn.Module)]
        kinds = key[0], *map(type, modules)
        alike = [own for own in [*self.memories.values()] if own.kinds == kinds]
        left = (own for own in alike if any(module() is None for module in own.modules))
        hints, period = (dict(alike[-1].hints), alike[-1].period) if alike else ({}, 1)
        memory = self.memories.put(
            key, next(left, None) or Memory(hints, period=period, kinds=kinds)
        )
        memory.modules, self.last_memory = tuple(map(weakref.ref, modules)), memory
        return memory
