"""Runs a loop's next step with stand-ins for all that changes, and undoes it."""

import copy
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnerv._compat.modes import Unrecorded, uncached_weights
from torchnerv.autofuse.syntax.build import Rewritten
from torchnerv.autofuse.syntax.traced import with_hooks
from torchnerv.autofuse.trial.arrays import check_unseen, may_be_filled
from torchnerv.autofuse.trial.branches import Branches
from torchnerv.autofuse.trial.context import (
    ACTIVE,
    Learnt,
    NoTimeLoop,
    Stop,
    Unsteady,
    refuse,
    stop,
)
from torchnerv.autofuse.trial.flow import Flow, Snapshot
from torchnerv.autofuse.trial.indexing import Indexing
from torchnerv.autofuse.trial.items import Items
from torchnerv.autofuse.trial.layouts import Hints, Kind, Listed
from torchnerv.autofuse.trial.lists import Entries
from torchnerv.autofuse.trial.numbers import NUMBERS, Numbers, Varying, fixed
from torchnerv.autofuse.trial.scalars import Scalars
from torchnerv.autofuse.trial.state import State
from torchnerv.autofuse.trial.structures import maker_of
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.frontend.recording.events import storage_of, tensors_in
from torchnerv.compiler.frontend.recording.recorder import Recorder
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.fusing.record import alias, named
from torchnerv.utils.interrupts import interrupt_deferred

_EXPECTED = StopIteration, GeneratorExit, AttributeError, KeyError, ImportError
"""The exceptions that code may catch in a trial, since no stand-in could be their cause."""

_MOST_LINES, _LINES_PER_OPERATION = 8192, 512
"""Watched Python is up to a hundred times as slow, so a trial runs only so much of it."""


class Ends(Unsupported):
    """The step that was tried is the loop's last."""


class Trial:
    """One try of a step.

    Args:
        step: Takes the loop's item, and returns True if the loop is to end.
        steps: The most that a kernel may run, this one included.
        unshared: The ids of the objects that one of the loop's variables alone refers to.

    Attributes:
        givens: The tensors that stand for another at each step, by their ids.
        copies: For the id of each container that holds stand-ins, it and the one that it copies.
        lists: The entries of each list that the step only reads, by its id.
        writes: For each storage that the step has written to, the gradient mode of each write.
        changed_storages: The real memory that the kernel's results will be written to.
        variables: What the step has left in variables of its own that later code may read.
        inner_loops: The file and the line of each loop that has run within the step.
    """

    def __init__(self, step: FunctionType, steps: int, hints: Hints, unshared: set[int]) -> None:
        self.unshared = unshared
        self.step, self.hints, self.grad_enabled = step, hints, torch.is_grad_enabled()
        self.watch = Watch([step], dry_run=True)
        self.recorder = Recorder(dry_run=True, restorable=self.watch.seen)
        self.recorder.hidden = *Recorder.hidden, __name__.rpartition(".")[0]
        # Else a step that ends the loop by chance would get a second chance in the kernel.
        self.recorder.draws_apart = True
        self.numbers, self.flow = Numbers(steps), Flow()
        self._proxy = own = weakref.proxy(self)  # a cycle would keep the loop's tensors alive
        self.state, self.indexing = State(own), Indexing(own)
        self.scalars, self.branches = Scalars(own), Branches(own)
        self.items = Items(own)
        self.watch.on_lines = partial(Trial._check_lines, own)
        self.givens: dict[int, Tensor] = {}
        self.copies: dict[int, tuple[Any, Any]] = {}
        self.lists: dict[int, Entries] = {}
        self.writes: dict[int, list[bool]] = {}
        self.snapshots: list[Snapshot] = []
        self.changed_storages: set[int] = set()
        self.variables: list[Any] = []
        self.inner_loops: set[tuple[str, int]] = set()
        self.stopped_by: Exception | None = None
        self._varying: set[int] = set()
        self._events_read = 0

    @property
    def has_drawn(self) -> bool:
        return any(event.operator.is_random for event in self.recorder.events)

    def _check_lines(self, lines: int) -> None:
        if lines > _MOST_LINES + _LINES_PER_OPERATION * len(self.recorder.events):
            self.stopped_by = self.stopped_by or NoTimeLoop("does most of its work in Python")
            self.watch.refuse("runs too many lines", "")

    def unrecorded(self) -> Unrecorded:
        """Return a context for work on tensors that is no part of the step."""
        return Unrecorded(self.grad_enabled)

    def rewritten(self, function: FunctionType) -> FunctionType:
        """Return the form of a callee that can take changing numbers, if it has one."""
        if type(rewritten := with_hooks(function)) is not Rewritten:
            return function
        self.watch.see_rewritten(function, rewritten.code)
        return rewritten.in_place_of(function)

    def add_given(self, tensor: Tensor) -> None:
        self.givens[id(tensor)] = tensor
        self._varying.add(id(tensor))

    def stand_in_for(self, tensor: Tensor, is_written: bool = False) -> Tensor:
        """Return another object with a tensor's values, which is a copy if it may be written to."""
        if vars(tensor):
            refuse("keeps something in an attribute of a tensor")
        self.add_given(
            given := self.recorder.copy_of(tensor) if is_written else alias(tensor, False)
        )
        return given

    def copy_of(self, container: Any, parts: dict[Any, Any]) -> Any:
        """Return a container like another, with stand-ins among its entries."""
        made = maker_of(container)(parts)
        self.copies[id(made)] = made, container
        return made

    def add_snapshot(self, result: Tensor, sources: Sequence[Tensor] = ()) -> None:
        self.snapshots.append(Snapshot(result, sources, len(self.recorder.events)))

    def varies(self, tensor: Tensor, or_is_made: bool = False) -> bool:
        """Whether a tensor comes from one that is another at each step, as far as is known."""
        events, varying = self.recorder.events, self._varying
        if id(tensor) in self.watch.seen:
            return id(tensor) in varying
        for operator, args, kwargs, result, *_ in events[self._events_read :]:
            given = map(id, tensors_in((*args, *kwargs.values())))
            if operator.is_random or operator.writes or not varying.isdisjoint(given):
                varying.update(map(id, tensors_in(result)))
        self._events_read = len(events)
        if id(tensor) in varying or not or_is_made:
            return id(tensor) in varying
        with self.unrecorded():
            return self.recorder.has_made(tensor)

    def entry(self, items: Any, index: Any) -> Any:
        """Return `items[index]` of a real list, tuple or array, for an index that moves."""
        if entries := self.state.lists.get(id(items)):
            return entries.get(index)
        if type(items) is np.ndarray and (items.ndim != 1 or items.dtype.kind not in "biuf"):
            refuse("indexes a NumPy array that has more than numbers for entries")
        if id(items) not in self.watch.seen or self.is_changed(items):
            if not all(type(x) is not Varying and isinstance(x, NUMBERS) for x in items):
                return items[fixed(index)]
            items = copy.copy(items)
        if id(items) not in self.lists:
            self.lists[id(items)] = Entries(self._proxy, items)
        return self.lists[id(items)].get(index)

    def is_changed(self, container: Any) -> bool:
        """Whether it has stand-ins in it, or stands for another."""
        own = id(container), id(getattr(container, "__dict__", None))
        is_holder = any(holder in own for holder, _ in self.hints.places)
        return is_holder or id(container) in self.copies or id(container) in self.state.lists

    def learn_filled(self, items: list[Any]) -> None:
        """Start again with a stand-in for a list, to which the step assigns at a moving index."""
        if id(items) not in self.watch.seen or not self.state.mark(lambda x: x is items, Listed(0)):
            refuse("assigns to a list at an index that changes")
        stop(Learnt())

    def learn_logged(self, array: Any) -> None:
        """Likewise for a NumPy array."""
        if not (may_be_filled(array) and self.state.mark(lambda x: x is array, Kind.FILLED)):
            refuse("assigns to a NumPy array at an index that changes")
        stop(Learnt())

    def effects(self) -> list[Any]:
        """Return what is the same at two moments if the step has changed nothing in between."""
        changes = [(id(own.holder), own.key, id(own.after)) for own in self.watch.changes()]
        slots = (own.written for own in self.state.lists.values())
        return [len(self.numbers.draws), *changes, *(id(x.value) for own in slots for x in own)]

    def run(self, items: Iterator[Any]) -> None:
        """Run the step on each of some items, as one, or raise `Learnt` or `Unsupported`."""
        with interrupt_deferred():  # or it could leave stand-ins in the user's objects
            self.state.install()
            try:
                self._run(items)
            finally:
                # The traceback of a cause has this trial in it, and would keep it alive.
                ACTIVE.trial = self.stopped_by = self.watch.effect = None
                changes = self.watch.changes()
                self.state.read_afters()
                if changes:
                    self.watch.restore()
                self.state.uninstall()
        self.state.learn(changes)
        self._find_writes()
        self.items.check_draws()
        if self.state.arrays:
            read = tensors_in([(*own.args, *own.kwargs.values()) for own in self.recorder.events])
            check_unseen(self.state.arrays.values(), [*self.watch.seen.values(), *read])
        self.indexing.check_windows()

    def _run(self, items: Iterator[Any]) -> None:
        try:
            with uncached_weights(), self.recorder.listening(), self.watch:
                ACTIVE.trial = self
                if not (ends := any(map(self.step, items))):
                    self.state.close()
        except Stop:
            pass
        except Exception as error:
            ACTIVE.trial = None
            if self.stopped_by is None:
                raise self._cause_of(error) from None
        if self.stopped_by:
            raise self.stopped_by
        if caught := [own for own in self.watch.raised if not issubclass(own, _EXPECTED)]:
            raise Unsupported(f"catches an exception ({caught[0].__name__})")
        if self.watch.trains_script:
            raise Unsupported("calls a TorchScript function, whose gradient no record shows")
        if ends:
            raise Ends("ends within its first steps")

    def _cause_of(self, error: Exception) -> Exception:
        if not isinstance(error, Unsupported):
            first_line = str(error).partition("\n")[0][:120]
            return Unsteady(f"raises {type(error).__name__} when it is tried ({first_line})")
        if error.written is not None and self._learn_write(storage_of(error.written)):
            return Learnt()
        return named(error, self.watch)

    def _learn_write(self, storage: int) -> bool:
        """Have the next trial give the step copies of that memory, and say whether that is new."""
        tensors, hints = self.indexing.tensors.items(), self.hints
        frames = {
            k for k, own in tensors if storage_of(own.tensor) == storage and not own.is_writable
        }
        if frames:
            hints.written |= frames
            return True

        def is_written(item: Any) -> bool:
            is_tensor = type(item) is Tensor and not (item.is_leaf and item.requires_grad)
            return is_tensor and storage_of(item) == storage

        return self.state.mark(is_written, Kind.WRITTEN)

    def _find_writes(self) -> None:
        """Note what the step has written to, and learn of any stand-in that shares real memory."""
        for operator, args, kwargs, _, grad_enabled, place in self.recorder.events:
            for tensor in operator.written(args, kwargs) if operator.writes else ():
                if not operator.restrides:
                    self.writes.setdefault(storage_of(tensor), []).append(grad_enabled)
                elif id(tensor) in self.givens or self.indexing.has_frame(tensor):
                    raise Unsupported("changes the shape of a tensor in place", place=place)
        for key, given in self.givens.items() if self.writes else ():
            if (storage := storage_of(given)) in self.writes and key not in self.state.written:
                if self._learn_write(storage):
                    raise Learnt
                raise Unsupported("writes to a tensor that it also reads as an earlier step's")
