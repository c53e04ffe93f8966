"""Makes what the kernel's steps would have put into lists, with the aliases of the original."""

from collections import Counter
from collections.abc import Callable, Container
from functools import partial
from itertools import chain, combinations
from typing import Any

from torch import Tensor

from torchnerv.autofuse.partial_gradients import GradientGuard
from torchnerv.autofuse.pending import Pending, entries_of
from torchnerv.autofuse.trial.aliases import Aliases, overlap
from torchnerv.autofuse.trial.arrays import Array, tensor_of
from torchnerv.autofuse.trial.flow import IMMUTABLE, Effect, Results, Source, copier
from torchnerv.autofuse.trial.lists import Entries
from torchnerv.autofuse.trial.numbers import NUMBERS, Varying, has_tensor
from torchnerv.autofuse.trial.structures import leaves_of, maker_of, parts_of
from torchnerv.autofuse.trial.trial import Trial
from torchnerv.compiler.frontend.recording.events import storage_of, tensors_in
from torchnerv.compiler.unsupported import Unsupported

_SHARED = "keeps a view in a list, of memory that it also has elsewhere"
_EARLIER, _LATER = slice(None, -1), slice(1, None)


class _Column:
    """What stands in the place of one of the trial's objects, at each of the kernel's steps.

    Attributes:
        output: The id of the kernel's output whose frames those are, if they are no more than that.
        uses: How often the step has put that object into a list.
        is_guarded: Whether its entries miss the gradient from their uses within the kernel.
    """

    def __init__(self, make: Callable[[Results], list[Any]], output: int | None = None) -> None:
        self._make, self.output, self.uses, self.is_guarded = make, output, 0, False

    def guard(self, results: Results) -> GradientGuard | None:
        if self.is_guarded and GradientGuard not in results.made:
            results.made[GradientGuard] = GradientGuard([*results.state, *results.outputs.values()])
        return results.made[GradientGuard] if self.is_guarded else None

    def of(self, results: Results) -> list[Any]:
        if self not in results.made:
            entries, guard = self._make(results), self.guard(results)
            results.made[self] = guard.watch(entries) if guard else entries
        return results.made[self]


def _constant(source: Source) -> _Column:
    return _Column(lambda results: [source(results.objects)] * results.ahead.steps)


def _rebuilt(make: Callable[[dict[Any, Any]], Any], parts: dict[Any, _Column]) -> _Column:
    """Return the column of a new container at each step."""

    def made(results: Results) -> list[Any]:
        columns = {key: part.of(results) for key, part in parts.items()}
        steps = range(results.ahead.steps)
        return [make({key: own[k] for key, own in columns.items()}) for k in steps]

    return _Column(made)


def _starting(first: Source, column: _Column, rest: slice) -> _Column:
    """Return a column that has a real object at the first step, and then a part of another."""
    return _Column(lambda results: [first(results.objects), *column.of(results)[rest]])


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
        added = [slot.value for entries in trial.state.lists.values() for slot in entries.written]
        leaves = map(tensor_of, leaves_of(added, self._is_old))
        tensors = {id(x): x for x in leaves if type(x) is Tensor}
        self._users = Counter(storage_of(aliases.source(x)[0]) for x in tensors.values())
        for item in added:
            self._column(item)
        for key in () if self._are_only_stacked else self._differentiated(tensors):
            self._columns[key].is_guarded = True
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

    def _differentiated(self, tensors: dict[int, Tensor]) -> set[int]:
        """Return the ids of those of some new tensors that get a gradient from within the loop."""
        trial = self._trial
        if not (
            new := {k for k, x in tensors.items() if x.requires_grad} - trial.watch.seen.keys()
        ):
            return new
        used = [own.after for own in trial.flow.carries]
        for _, args, kwargs, result, *_ in trial.recorder.events:
            if any(x.requires_grad for x in tensors_in(result)):
                used += tensors_in((*args, *kwargs.values()))
        return new.intersection(map(id, used))

    def _is_old(self, item: Any) -> bool:
        return id(item) in self._trial.watch.seen and id(item) not in self._trial.copies

    def _of_other(self, item: Any) -> _Column:
        trial = self._trial
        if type(item) is Array:
            (tensors := self._column(item.tensor)).uses += 1
            return _Column(lambda results: [x.numpy() for x in tensors.of(results)])
        if has_tensor(item):
            trial.flow.outputs[key := id(item.tensor)] = item.tensor
            kind = type(item.value)
            return _Column(lambda results: [*map(kind, results.stacked(key).tolist())])
        if type(item) is Varying:
            return _Column(lambda results: [*results.ahead.column(item)])
        is_stand_in = type(item).__module__.startswith(__package__)
        is_immutable = type(item) in IMMUTABLE or isinstance(item, NUMBERS)
        if not is_stand_in and (self._is_old(item) or is_immutable):
            return _constant(trial.flow.source(item))
        if (parts := parts_of(item)) is None:
            raise Unsupported(f"keeps a new {type(item).__name__} in a list at each step")
        _, original = trial.copies.get(id(item), (None, None))
        if not isinstance(item, tuple):
            if original is not None and id(item) not in trial.state.containers:
                raise Unsupported("moves a container from one list to another")
            (self._made_kinds if original is None else self._given_kinds).add(type(item))
        new = _rebuilt(maker_of(item), {key: self._column(x) for key, x in parts.items()})
        return new if original is None else _starting(trial.flow.source(original), new, _LATER)

    def _of_tensor(self, tensor: Tensor) -> _Column:
        trial, aliases, key = self._trial, self._aliases, id(tensor)
        carry, source = aliases.carries.get(key), aliases.source(tensor)[0]
        is_made = trial.recorder.has_made(source) and id(aliases.root(source)) not in aliases.kept
        is_fresh = is_made and storage_of(source) not in aliases.borrowed
        if vars(tensor):
            raise Unsupported("keeps something in an attribute of a tensor")
        if carry and key in aliases.kept:
            if carry.after is not tensor:  # each step then has another view of that memory
                raise Unsupported(_SHARED)
            return _constant(carry.first)
        if carry and key not in trial.state.written and not (self._are_only_stacked and is_fresh):
            (after := self._column(carry.after)).uses += 1
            return _starting(carry.first, after, _EARLIER)
        if (own := self._inputs.get(key)) and (each := own.each):
            return _Column(lambda results: [*each(results.ahead, results.objects)])
        is_steady = key in trial.watch.seen or (self._are_only_stacked and key not in self._varying)
        if is_steady and not (key in trial.givens or is_made):
            return _constant(trial.flow.source(tensor))
        is_alone = self._are_only_stacked or self._users[storage_of(source)] == 1
        if not (is_fresh and is_alone) and (column := self._of_view(tensor)):
            return column
        if not is_fresh:
            raise Unsupported(_SHARED)
        trial.flow.outputs[key] = tensor
        self._sources.append(source)
        frames = _Column(lambda results: entries_of(results.stacked(key)), key)
        if carry and key in trial.state.written:
            return _starting(carry.first, frames, _LATER)
        if tensor.is_contiguous() or self._are_only_stacked:
            return frames
        copy = copier(tensor)
        return _Column(lambda results: [*map(copy, results.stacked(key))])

    def _of_view(self, tensor: Tensor) -> _Column | None:
        """Return a column of real views, of the tensors that stand for what this is a view of."""
        trial = self._trial
        slots = ((own, x) for own in trial.indexing.tensors.values() for x in own.slots.values())
        if views := next((own.views(x.index) for own, x in slots if x.value is tensor), None):
            return _Column(lambda results: views(results.ahead, results.objects))
        found = self._aliases.views.last_step(tensor)
        if found is None or found[0].grad_enabled != trial.grad_enabled:
            return None
        event, same_view = found
        (whole := self._column(event.args[0])).uses += 1
        return _Column(lambda results: [*map(same_view, whole.of(results))])

    def effects(self) -> list[Effect]:
        """Return what puts into each list what the kernel's steps have made."""
        found = [self._filler(key, entries) for key, entries in self._trial.state.lists.items()]
        for key, carry in self._aliases.carries.items():
            if after := self._columns.get(id(carry.after)):
                found.append(partial(_share_last, key, after))
        return found

    def _filler(self, key: int, entries: Entries) -> Effect:
        columns = [self._columns[id(slot.value)] for slot in entries.written]
        items, growth = self._trial.flow.source(entries.items), entries.growth
        if not growth:
            indices = [slot.index for slot in entries.written]
            return partial(_assign, items, [*zip(indices, columns, strict=True)])
        is_alone = growth == 1 and (columns[0].uses == 1 or self._are_only_stacked)
        if key in self._lazy and is_alone and not entries.copies and columns[0].output:
            lag = max(slot.lag or 0 for slot in entries.slots.values())
            return partial(_extend_lazily, items, columns[0], lag)
        return partial(_extend, items, columns, growth < 0, id(entries) if entries.copies else None)


def _share_last(key: int, after: _Column, results: Results) -> None:
    """Give a variable the very tensor that a list has got from it."""
    if key in results.lasts and after in results.made:
        results.lasts[key] = results.made[after][-1]


def _assign(source: Source, columns: list[tuple[Any, _Column]], results: Results) -> None:
    items = source(results.objects)
    for index, column in columns:
        for position, value in zip(results.ahead.column(index), column.of(results), strict=True):
            items[position] = value


def _extend_lazily(source: Source, column: _Column, lag: int, results: Results) -> None:
    """Add placeholders, but real tensors for the last `lag` entries, which the next step reads."""
    assert column.output
    items, frames, last = source(results.objects), results.stacked(column.output), []
    guard = column.guard(results)
    if lag := min(lag, len(frames)):
        frames, read = frames.split_with_sizes([len(frames) - lag, lag])
        last = entries_of(read, guard)
    if len(frames):
        items += [Pending(frames, items, guard)] * len(frames)
    items += last


def _extend(
    source: Source, columns: list[_Column], at_front: bool, copy: int | None, results: Results
) -> None:
    """Add real entries, to a new list under that key of the `lasts` if the step makes a `copy`."""
    items = source(results.objects)
    added = [*chain.from_iterable(zip(*(own.of(results) for own in columns), strict=True))]
    if copy:
        results.lasts[copy] = type(items)([*added[::-1], *items] if at_front else [*items, *added])
    elif at_front:
        items[:0] = added[::-1]
    else:
        items += added
