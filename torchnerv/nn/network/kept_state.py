"""Finds out whether a layer keeps state from call to call, as a spiking neuron may.

It does if a call changes something that it also reads: an attribute, a container, a tensor or an
iterator. What it only stores, such as its last result, is no state. The calls are watched by the
same means as a step of `scan`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import IOBase
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchnerv._compat.modules import without_hooks
from torchnerv._compat.tensors import is_written, pytree, unrecorded_copy, write_mark
from torchnerv.compiler.frontend.effects.captured_state import fills_cache, load, store
from torchnerv.compiler.frontend.effects.snapshot import ABSENT, GENERATORS, Change
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.nn.network.layers import is_stock, on_rows

_MOST_COPIED = 2**16  # values of a tensor that is watched in a real call
_OF_TENSORS = frozenset(dir(Tensor))


class Habit(NamedTuple):
    """What a layer does beside giving its results, in training or in evaluation mode.

    Attributes:
        state: Where it keeps state, if it must be called one step at a time.
        has_rows: Whether that state has a part for each row, which masks must reach.
        start: The number from which all of that state starts, if there is one.
        uses_batch: Whether its results, or a tensor that it keeps, depend on all its rows.
    """

    state: str | None = None
    has_rows: bool = False
    start: float | None = None
    uses_batch: bool = False


class HoldsIterator(BaseException):
    """Stops a call before it advances an iterator, which could not be put back."""


class WatchedCall(Watch):
    """A context for one call of a layer, which can be undone.

    Args:
        is_trial: Whether to compare the values of all tensors, since a write through `.data` leaves
            no other mark. A real call cannot afford that, nor the wait for a GPU.
    """

    def __init__(self, layer: nn.Module, is_trial: bool) -> None:
        super().__init__([layer, *layer.buffers()], on_tensor=self._remember)
        self._watched, self._is_trial = layer, is_trial
        self._tensors: list[tuple[Tensor, Tensor, Tensor, int | Tensor, bool]] = []

    def _remember(self, x: Tensor) -> None:
        is_dense = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided
        if not is_dense or x.is_meta or x.is_quantized or x.is_nested:
            return
        if self._is_trial or not (x.numel() > _MOST_COPIED or (x.is_leaf and x.requires_grad)):
            values = unrecorded_copy(x)
            mark = values if self._is_trial else write_mark(x)
            self._tensors.append((x, x.detach(), values, mark, x.requires_grad))

    def refuse(self, reason: str, cure: str) -> None:
        if any(isinstance(x, Iterator) and not isinstance(x, IOBase) for x in self.seen.values()):
            raise HoldsIterator
        super().refuse(reason, cure)

    def look_up(self, names: Iterable[str]) -> None:
        """A call such as `(a * b).mean()` does not read the layer's own attribute `mean`."""
        super().look_up(set(names) - _OF_TENSORS)

    def reflect(self, ends: list[Any]) -> None:
        super().look_up(name for name in ends if isinstance(name, str))
        super().reflect(ends)

    def _is_read(self, change: Change) -> bool:
        holder, key, before, _ = change
        if key is None or isinstance(holder, CellType) or id(holder) in self.opened:
            return not fills_cache(change, self.seen)
        if before is ABSENT and isinstance(key, str):  # its class had a default, or it had none
            return key in self.names or any(key == other for _, other, _ in self.reads)
        return any(own is holder and key == other for own, other, _ in self.reads)

    def written(self) -> list[Tensor]:
        """Return the tensors from outside the call to which it has written."""
        return [x for x, _, _, mark, _ in self._tensors if is_written(x, mark)]

    def state(self, draws: bool = False) -> list[Change]:
        """Return what the call has both read and changed, but for the buffers of torch's modules.

        Args:
            draws: Whether one of Python's or NumPy's random generators counts.
        """
        found = [*filter(self._is_read, self.changes())]
        if written := self.written():
            stock = {id(x) for m in self._watched.modules() if is_stock(m) for x in m.buffers()}
            names = {id(value): key for _, key, value in self.places()}
            found += (Change(None, names.get(id(x)), x, x) for x in written if id(x) not in stock)
        return [own for own in found if draws or not isinstance(own.holder, GENERATORS)]

    def undo(self) -> None:
        """Put the layer back as it was."""
        self.restore()
        for tensor, memory, before, _, required in self._tensors:
            if is_written(tensor, before):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = memory.data.copy_(before)
            if tensor.requires_grad and not required:
                tensor.detach_()


Attempt = Callable[[Sequence[Tensor]], tuple[Any, WatchedCall]]


@contextmanager
def attempts(layer: nn.Module) -> Iterator[Attempt]:
    """Yield a function that calls a layer, always with the same draws. Afterwards undo all."""

    def attempt(arguments: Sequence[Tensor]) -> tuple[Any, WatchedCall]:
        undo.callback((watch := WatchedCall(layer, is_trial=True)).undo)
        with torch.random.fork_rng([arguments[0].device] if arguments[0].is_cuda else []), watch:
            return on_rows(layer, arguments, copy=False), watch

    with ExitStack() as undo, torch.no_grad():
        yield attempt


def _contents(change: Change) -> list[Any]:
    """Return the tensors, numbers and other things that a change has left."""
    leaves = pytree.tree_leaves([change.holder if change.key is None else None, change.after])
    return leaves + [x for own in leaves for x in getattr(own, "__dict__", {}).values()]


def _has_rows(change: Change, rows: int) -> bool:
    arrays = (x for x in _contents(change) if isinstance(x, Tensor | np.ndarray))
    return any(rows in x.shape for x in arrays)


def _is_statistic(x: Any) -> bool:
    """Whether it is more than a count of the calls."""
    return isinstance(x, np.ndarray) or (
        isinstance(x, Tensor) and (x.is_floating_point() or x.dim() > 0)
    )


def _copies(*trees: Any) -> list[Tensor]:
    return [x.nan_to_num() for x in pytree.tree_leaves(trees) if isinstance(x, Tensor)]


def _mixes_rows(layer: nn.Module, arguments: Sequence[Tensor]) -> bool:
    found = []
    for factor in (1, 2.5):
        given = [x.clone() for x in arguments]
        for x in filter(Tensor.is_floating_point, given):
            x[1:] *= factor
        with attempts(layer) as attempt:
            found.append([y[0] for y in _copies(attempt(given)[0])])
    return not all(a.is_meta or torch.allclose(a, b) for a, b in zip(*found, strict=True))


def _start(layer: nn.Module, arguments: Sequence[Tensor]) -> float | None:
    """Return a number such that a state which is full of it acts as the layer's first state."""
    with suppress(Exception), attempts(layer) as attempt:  # its state may be of any kind
        results, watch = attempt(_copies(arguments))
        places = [own for own in watch.state() if _has_rows(own, len(arguments[0]))]
        first = _copies(results, [own.after for own in places])
        starts = [own.before for own in places]  # or else a default of the class
        starts += (value for _, key, value in watch.reads if any(key == x.key for x in places))
        number = float(next((x for x in starts if isinstance(x, int | float)), 0))
        for holder, key, _, after in places:
            store(holder, key, pytree.tree_map(lambda x: torch.full_like(x, number), after))
        results, _ = attempt(_copies(arguments))
        again = _copies(results, [load(own.holder, own.key) for own in places])
        return number if places and all(map(torch.equal, first, again)) else None
    return None


def examine(layer: nn.Module, arguments: Sequence[Tensor]) -> Habit:
    """Return a layer's habit in its present mode, and leave it as it was.

    Raises:
        Exception: Whatever the layer raises for these arguments.
    """
    rows, trains = len(arguments[0]), any(module.training for module in layer.modules())
    arguments = [x.detach() for x in arguments]
    larger = [1.5 * x if x.is_floating_point() else x.clone() for x in arguments]
    with without_hooks(layer):
        try:
            with attempts(layer) as attempt:
                first = attempt([x.clone() for x in arguments])[1].state()
                watch = attempt(larger)[1]
                changes, writes = watch.state(draws=not trains), bool(watch.written())
        except HoldsIterator:
            return Habit("an iterator", has_rows=True)
        mixes = _mixes_rows(layer, arguments)
        if not mixes:  # else it is the data-dependent start of a norm, or a cache
            changes += (own for own in first if _has_rows(own, rows))
        of_rows = [own for own in changes if _has_rows(own, rows)]
        names = (own.key for own in of_rows or changes if isinstance(own.key, str))
        where = next((f"its attribute {name}" for name in names), "an attribute")
        if of_rows:
            return Habit(where, True, _start(layer, arguments), mixes)
    statistics = any(_is_statistic(x) for own in changes for x in _contents(own))
    is_norm = mixes and (trains or not statistics)  # which has running statistics, or counts
    state = where if changes and not is_norm else None
    return Habit(state, uses_batch=mixes or statistics or writes)
