"""A cell's kernels for the state that its modules are in, or the reason why there are none."""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import TypeVar

import torch
from torch import Tensor

from torchnerv.ops.fused import watch
from torchnerv.ops.fused.cell import Cell, Unsupported, subject
from torchnerv.ops.fused.cpu.run import Kernels
from torchnerv.ops.fused.host import Host
from torchnerv.ops.fused.lower import lower
from torchnerv.ops.fused.trace import trace

T = TypeVar("T")
_REMEMBERED = 8
_RESTLESS = "a layer's settings change with every call, so it would be traced at every call"


def _build(cell: Cell, weights: dict[str, Tensor], dtype: torch.dtype) -> Kernels:
    """Two traces must agree. Their batch sizes are the size of no other axis."""
    sizes = watch.sizes_within(cell, weights, dtype)
    outlines = []
    for batch in islice((size for size in count(43, 4) if size not in sizes), 2):
        lowered = lower(cell, trace(cell, weights, dtype, batch))
        host = Host(lowered, batch)
        outlines.append((list(lowered.forward.carried[0].pool.values), host.outline()))
    if outlines[0] != outlines[1]:
        raise Unsupported("a layer computes with the number of rows")
    host.require_linear(dtype)
    kernels = Kernels(cell, lowered, host)
    host.forget_examples()
    return kernels


def _attempt(cell: Cell, weights: dict[str, Tensor], dtype: torch.dtype) -> Kernels | str:
    try:
        with torch.random.fork_rng([]):
            return _build(cell, weights, dtype)
    except Unsupported as error:
        return str(error)
    except Exception as error:  # a module can fail in any way, and will again when it is stepped
        return f"{subject()} cannot be traced ({type(error).__name__}: {error})"


def _latest(entries: dict[Hashable, T]) -> dict[Hashable, T]:
    return dict(list(entries.items())[-_REMEMBERED:])


class Compiled:
    def __init__(self, cell: Cell) -> None:
        self._cell, self._misses = cell, 0
        # By the modules' attributes and the dtype, and then by what the step did.
        self._known: dict[Hashable, dict[Hashable, Kernels] | str] = {}
        self._last: Hashable = None

    def now(self, survey: watch.Survey, dtype: torch.dtype, insist: bool) -> Kernels | str:
        """Unless `insist`, a refusal is remembered, and a step that keeps changing gets one."""

        def conduct() -> Hashable:
            return watch.conduct(self._cell, survey.weights, dtype) if survey.opaque else None

        known = self._known.get(state := (survey.attributes, dtype), {})
        if isinstance(known, str) and not insist:
            return known
        known = {} if isinstance(known, str) else known
        doing = conduct() if known else None  # a step that is not known to be harmless is not run
        repeated, self._last = self._last == (state, doing), (state, doing)
        if doing in known:
            self._misses = 0
            return known[doing]
        if self._misses >= _REMEMBERED and not (repeated or insist):
            return _RESTLESS
        self._misses += 1
        # A new thread is free of the caller's autocast, grad mode, checkpointing and the like.
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(_attempt, self._cell, survey.weights, dtype).result()
        entry = found if isinstance(found, str) else _latest(known | {conduct(): found})
        self._known = _latest(self._known | {state: entry})
        return found
