"""Makes what the kernel's steps would have put into lists, with the aliases of the original."""

from collections import Counter
from collections.abc import Callable, Container
from itertools import chain, combinations
from typing import Any

import torch
from torch import Tensor

from torchnerv.autofuse.pending import Pending, entries_of
from torchnerv.autofuse.trial.aliases import Aliases, overlap
from torchnerv.autofuse.trial.flow import Results
from torchnerv.autofuse.trial.lists import Entries
from torchnerv.autofuse.trial.numbers import NUMBERS, Varying, has_tensor
from torchnerv.autofuse.trial.structures import leaves_of, parts_of, with_parts
from torchnerv.autofuse.trial.trial import Trial
from torchnerv.autofuse.trial.views import Views
from torchnerv.compiler.frontend.effects.objects import ATOMS
from torchnerv.compiler.frontend.recording.events import storage_of
from torchnerv.compiler.unsupported import Unsupported

_IMMUTABLE = ATOMS - {slice, object}
_SHARED = "keeps a view in a list, of memory that it also has elsewhere"


class _Column:
    """What stands in the place of one of the trial's objects, at each of the kernel's steps.

    Attributes:
        output: The id of the kernel's output whose frames those are, if they are no more than that.
        uses: How often the step has put that object into a list.
    """

    def __init__(self, make: Callable[[Results], list[Any]], output: int | None = None) -> None:
        self._make, self.output, self.uses = make, output, 0
        self.made: list[Any] | None = None

    def of(self, results: Results) -> list[Any]:
        if self.made is None:
            self.made = self._make(results)
        return self.made


def _constant(item: Any) -> _Column:
    return _Column(lambda results: [item] * results.ahead.steps)


def _rebuilt(like: Any, parts: dict[Any, _Column], first: Any) -> _Column:
    """Return the column of a new container at each step, but for any `first` that is real."""

    def make(results: Results) -> list[Any]:
        columns = {key: part.of(results) for key, part in parts.items()}
        steps = range(results.ahead.steps)
        made = [with_parts(like, {key: own[k] for key, own in columns.items()}) for k in steps]
        return made if first is None else [first, *made[1:]]

    return _Column(make)


class Elements:
    """The entries that the step of a trial has put into lists.

    Args:
        varying: The ids of the tensors that are another at each step.
        lazy: For each list that may get placeholders, whether it is only ever stacked. If all are,
            nothing can tell which of their entries share memory.
    """

    def __init__(
        self, trial: Trial, aliases: Aliases, varying: Container[int], lazy: dict[int, bool]
    ) -> None:
        self._trial, self._aliases, self._varying, self._lazy = trial, aliases, varying, lazy
        self._are_only_stacked = all(map(lazy.get, trial.state.lists))
        self._inputs = {id(own.given): own for own in trial.flow.inputs}
        self._columns: dict[int, _Column] = {}
        self._sources: list[Tensor] = []  # whose memory the kernel's outputs have
        self._given_kinds, self._made_kinds = set[type](), set[type]()  # of mutable containers
        self._views = Views(trial.recorder.events)
        added = [slot.value for entries in trial.state.lists.values() for slot in entries.written]
        tensors = {id(x): x for x in leaves_of(added, self._is_old) if type(x) is Tensor}
        self._users = Counter(storage_of(aliases.source(x)[0]) for x in tensors.values())
        for item in added:
            self._column(item)
        pairs = () if self._are_only_stacked else combinations(self._sources, 2)
        if any(overlap(*pair) for pair in pairs):
            raise Unsupported(_SHARED)
        if self._given_kinds & self._made_kinds:
            raise Unsupported("keeps the same container in a list at two steps")

    def _column(self, item: Any) -> _Column:
        if id(item) not in self._columns:
            plan = self._of_tensor if type(item) is Tensor else self._of_other
            self._columns[id(item)] = plan(item)
        self._columns[id(item)].uses += 1
        return self._columns[id(item)]

    def _is_old(self, item: Any) -> bool:
        return id(item) in self._trial.watch.seen and id(item) not in self._trial.copies

    def _of_other(self, item: Any) -> _Column:
        trial = self._trial
        if has_tensor(item):
            trial.flow.outputs[key := id(item.tensor)] = item.tensor
            return _Column(lambda results: [*map(type(item.value), results.stacked[key].tolist())])
        if type(item) is Varying:
            return _Column(lambda results: [*results.ahead.column(item)])
        is_stand_in = type(item).__module__.startswith(__package__)
        is_immutable = type(item) in _IMMUTABLE or isinstance(item, NUMBERS)
        if not is_stand_in and (self._is_old(item) or is_immutable):
            return _constant(item)
        if (parts := parts_of(item)) is None:
            raise Unsupported(f"keeps a new {type(item).__name__} in a list at each step")
        _, original = trial.copies.get(id(item), (None, None))
        if not isinstance(item, tuple):
            if original is not None and id(item) not in trial.state.containers:
                raise Unsupported("moves a container from one list to another")
            (self._made_kinds if original is None else self._given_kinds).add(type(item))
        return _rebuilt(item, {key: self._column(x) for key, x in parts.items()}, original)

    def _of_tensor(self, tensor: Tensor) -> _Column:
        trial, aliases, key = self._trial, self._aliases, id(tensor)
        carry, source = aliases.carries.get(key), aliases.source(tensor)[0]
        is_made = trial.recorder.has_made(source) and id(aliases.root(source)) not in aliases.kept
        is_fresh = is_made and storage_of(source) not in aliases.borrowed
        if vars(tensor):
            raise Unsupported("keeps something in an attribute of a tensor")
        if carry and key in aliases.kept:
            return _constant(carry.original)
        if carry and key not in trial.state.written and not (self._are_only_stacked and is_fresh):
            (after := self._column(carry.after)).uses += 1
            return _Column(lambda results: [carry.original, *after.of(results)[:-1]])
        if (own := self._inputs.get(key)) and (each := own.each):
            return _Column(lambda results: [*each(results.ahead)])
        is_steady = key in trial.watch.seen or key not in self._varying
        if is_steady and not (key in trial.givens or is_made):
            return _constant(tensor)
        is_alone = self._are_only_stacked or self._users[storage_of(source)] == 1
        if not (is_fresh and is_alone) and (column := self._of_view(tensor)):
            return column
        if not is_fresh:
            raise Unsupported(_SHARED)
        trial.flow.outputs[key] = tensor
        self._sources.append(source)
        if carry and key in trial.state.written:
            return _Column(lambda results: [carry.original, *entries_of(results.stacked[key][1:])])
        if tensor.is_contiguous() or is_alone:
            return _Column(lambda results: entries_of(results.stacked[key]), key)
        return _Column(lambda r: [torch.empty_like(tensor).copy_(x) for x in r.stacked[key]])

    def _of_view(self, tensor: Tensor) -> _Column | None:
        """Return a column of real views, of the tensors that stand for what this is a view of."""
        trial = self._trial
        slots = ((own, x) for own in trial.indexing.tensors.values() for x in own.slots.values())
        if frame := next(((own.view, x.index) for own, x in slots if x.value is tensor), None):
            view, index = frame
            return _Column(lambda results: [*map(view, results.ahead.column(index))])
        found = self._views.last_step(tensor)
        if found is None or found[0].grad_enabled != trial.grad_enabled:
            return None
        event, same_view = found
        (whole := self._column(event.args[0])).uses += 1
        return _Column(lambda results: [*map(same_view, whole.of(results))])

    def put(self, results: Results) -> None:
        """Put into each list what the kernel's steps have made."""
        for key, entries in self._trial.state.lists.items():
            columns = [self._columns[id(slot.value)] for slot in entries.written]
            if not entries.growth:
                for slot, column in zip(entries.written, columns, strict=True):
                    positions = results.ahead.column(slot.index)
                    for position, value in zip(positions, column.of(results), strict=True):
                        entries.items[position] = value
            elif key in self._lazy and (output := self._whole_output(entries, columns[0])):
                _extend_lazily(entries, results.stacked[output])
            else:
                steps = zip(*(column.of(results) for column in columns), strict=True)
                _extend(entries, [*chain.from_iterable(steps)])
        for key, carry in self._aliases.carries.items():
            after = self._columns.get(id(carry.after))
            if key in results.lasts and after and after.made:  # a list has that tensor too
                results.lasts[key] = after.made[-1]

    def _whole_output(self, entries: Entries, column: _Column) -> int | None:
        """Return the output that has all of a list's new entries, if nothing else needs those."""
        is_alone = column.uses == 1 or self._are_only_stacked
        return column.output if is_alone and entries.growth == 1 and not entries.copies else None


def _extend_lazily(entries: Entries, frames: Tensor) -> None:
    """Add placeholders, but real tensors for the last entries if the next step reads them."""
    items, last = entries.items, []
    if lag := min(max(slot.lag or 0 for slot in entries.slots.values()), len(frames)):
        frames, read = frames.split_with_sizes([len(frames) - lag, lag])
        last = entries_of(read)
    if len(frames):
        items += [Pending(frames, items)] * len(frames)
    items += last


def _extend(entries: Entries, added: list[Any]) -> None:
    if entries.copies:
        items = entries.items
        whole = [*added[::-1], *items] if entries.growth < 0 else [*items, *added]
        entries.items = type(items)(whole)
    elif entries.growth < 0:
        entries.items[:0] = added[::-1]
    else:
        entries.items += added
