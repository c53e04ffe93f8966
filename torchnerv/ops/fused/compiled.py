"""A cell's kernels for the state that its modules are in, or the reason why there are none."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import TypeVar

import torch

from torchnerv._compat import has_gradient_hooks, uncached_weights
from torchnerv.ops.fused.cell import Cell, Unsupported, subject
from torchnerv.ops.fused.cpu.run import Kernels
from torchnerv.ops.fused.guard import unchanged
from torchnerv.ops.fused.host import Host
from torchnerv.ops.fused.lower import lower
from torchnerv.ops.fused.trace import Trace, record, simplified
from torchnerv.ops.fused.watch import Survey, survey

T = TypeVar("T")
_REMEMBERED = 8
_RESTLESS = "a layer's settings change with every call, so it would be traced at every call"


def _recorded(cell: Cell, found: Survey, dtype: torch.dtype, batch: int) -> Trace:
    if any(has_gradient_hooks(weight) or weight.retains_grad for weight in found.weights.values()):
        raise Unsupported("a weight has a hook, which would see the tracing")
    with unchanged(found.held, generators=found.opaque), uncached_weights():
        return record(cell, found.weights, dtype, batch)


def _conduct(cell: Cell, found: Survey, dtype: torch.dtype) -> Hashable:
    """What a step does now. This catches a change in what a survey cannot see into."""
    return _recorded(cell, found, dtype, 2).outline()


def _build(cell: Cell, found: Survey, dtype: torch.dtype) -> Kernels:
    """Two traces must agree. Their batch sizes are the size of no other axis."""
    small, single = (_recorded(cell, found, dtype, batch) for batch in (2, 1))
    with torch.no_grad():
        if _recorded(cell, found, dtype, 2).functions != small.functions:
            raise Unsupported("a layer does something else when gradients are off")
    if survey(cell.step).settings != found.settings:
        raise Unsupported("a layer changes a global variable")
    outlines, sizes = [], small.sizes()
    for batch in islice((size for size in count(43, 4) if size not in sizes), 2):
        trace = _recorded(cell, found, dtype, batch)
        lowered = lower(cell, simplified(trace))
        host = Host(lowered, batch)
        outlines.append((list(lowered.forward.carried[0].pool.values), host.outline()))
    if outlines[0] != outlines[1] or not single.functions == small.functions == trace.functions:
        raise Unsupported("a layer computes with the number of rows, or differs from call to call")
    host.require_linear(dtype)
    kernels = Kernels(cell, lowered, host)
    host.forget_examples()
    return kernels


def _apart(function: Callable[..., T], cell: Cell, found: Survey, dtype: torch.dtype) -> T | str:
    """A new thread is free of the caller's autocast, grad mode, checkpointing and the like."""

    def attempt() -> T | str:
        try:
            return function(cell, found, dtype)
        except Unsupported as error:
            return str(error)
        except Exception as error:  # a module can fail in any way, and will again when stepped
            return f"{subject()} cannot be traced ({type(error).__name__}: {error})"

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).result()


def _latest(entries: dict[Hashable, T]) -> dict[Hashable, T]:
    return dict(list(entries.items())[-_REMEMBERED:])


class Compiled:
    def __init__(self, cell: Cell) -> None:
        self._cell, self._misses = cell, 0
        # By the modules' attributes and the dtype, and then by what the step did.
        self._known: dict[Hashable, dict[Hashable, Kernels] | str] = {}
        self._last: Hashable = None

    def now(self, found: Survey, dtype: torch.dtype, insist: bool) -> Kernels | str:
        """Unless `insist`, a refusal is remembered, and a step that keeps changing gets one."""
        known = self._known.get(state := (found.settings, found.kinds, dtype), {})
        if isinstance(known, str) and not insist:
            return known
        known = {} if isinstance(known, str) else known
        doing = _apart(_conduct, self._cell, found, dtype) if found.opaque else None
        repeated, self._last = self._last == (state, doing), (state, doing)
        if doing in known:
            self._misses = 0
            return known[doing]
        if self._misses >= _REMEMBERED and not (repeated or insist):
            return _RESTLESS
        self._misses += 1
        made = _apart(_build, self._cell, found, dtype)
        entry = made if isinstance(made, str) else _latest(known | {doing: made})
        self._known = _latest(self._known | {state: entry})
        return made
