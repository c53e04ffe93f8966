"""Lists that a step indexes by a changing number, or adds to.

A list that the step changes is replaced by a stand-in for the trial. So the step cannot learn its
length or its entries in any way that the kernel would not follow.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from torchnerv.autofuse.pending import Pending, filled
from torchnerv.autofuse.trial.ahead import Ahead
from torchnerv.autofuse.trial.context import Learnt, NoTimeLoop, Unsteady, refuse, stop
from torchnerv.autofuse.trial.flow import Flow, Input, are_alike
from torchnerv.autofuse.trial.layouts import Item, Listed
from torchnerv.autofuse.trial.numbers import (
    NUMBERS,
    Varying,
    affine,
    has_tensor,
    stride_of,
    value_of,
)
from torchnerv.autofuse.trial.slots import Slot, Slots, key_of
from torchnerv.autofuse.trial.structures import leaves_of, parts_of
from torchnerv.compiler.frontend.effects.objects import ATOMS
from torchnerv.compiler.frontend.effects.snapshot import same
from torchnerv.compiler.frontend.recording.events import storage_of
from torchnerv.compiler.frontend.recording.trace import check_tensor


def _inside(item: Any, path: Sequence[Any]) -> Any:
    for key in path:
        item = (parts_of(item) or {})[key]
    return item


def _at(items: Any, index: int, *path: Any) -> Any:
    return _inside(items[index], path)


def _keys(trial: Any) -> set[int]:
    """Return the ids of the objects that a step could look up, and would miss by a stand-in."""
    holders = (holder for holder, _ in trial.watch.snapshot.holders.values())
    tables = (own for own in holders if own and isinstance(own, dict | set))
    return {id(key) for own in tables for key in own if type(key) not in ATOMS}


class Entries(Slots):
    """The entries of a list or tuple that a step has come to.

    Args:
        growth: How many entries each step adds. It is negative if they go to the front, and the
            indices of the slots then count from the back.
        numbers: The layout of those that are numbers, if they come from tensors.

    Attributes:
        added: How many the step has added so far.
        copies: How many new lists it has made in this one's place, as `ys = ys + [y]` does.
    """

    def __init__(
        self, trial: Any, items: Any, growth: int = 0, numbers: Item | None = None
    ) -> None:
        super().__init__()
        self.trial, self.items, self.growth = trial, items, growth
        self.added = self.copies = 0
        self._numbers = numbers
        self._constants: list[int] = []

    @property
    def length(self) -> Any:
        return affine(len(self.items) + self.added, abs(self.growth))

    def entry(self, position: int) -> Any:
        """Return what the real list has at the index of a slot."""
        position = -1 - position if self.growth < 0 else position
        if type(self.items[position]) is Pending:
            with self.trial.unrecorded():
                filled(self.items)
        return self.items[position]

    def _slot_index(self, index: Any) -> Any:
        index = self.trial.numbers.position(index, length := self.length)
        return length - 1 - index if self.growth < 0 else index

    def get(self, index: Any) -> Any:
        """Return `items[index]`."""
        if type(index) is slice:
            start, width = self.trial.numbers.window(index, self.length)
            return type(self.items)(self.get(start + k) for k in range(width))
        index = self._slot_index(index)
        if key_of(index) not in self.slots and value_of(index) >= len(self.items):
            stop(Unsteady("reads the entry of a list that it has just added, by another index"))
        if type(index) is not int:
            return self.slot(index).value
        self._constants.append(index)
        self.trial.watch.touch(entry := self.entry(index))
        return entry

    def set(self, index: Any, value: Any) -> None:
        """Do `items[index] = value`."""
        if type(index) is slice:
            refuse("assigns to a slice of a list that it fills")
        self._write(self._slot_index(index), value)

    def _write(self, index: Any, value: Any) -> None:
        slot = self.slots.setdefault(key_of(index), Slot(index))
        slot.value, slot.is_written = value, True

    def add(self, values: Iterable[Any], at_front: bool) -> None:
        """Add entries, each one further out than the one before."""
        for value in values:
            if at_front != (self.growth < 0) or self.added >= abs(self.growth):
                stop(Unsteady("adds to a list in a way that changes from step to step"))
            self._write(self.length, value)
            self.added += 1

    def _read(self, index: Any) -> Slot:
        with self.trial.unrecorded():
            given = self._stand_in_for(self.entry(value_of(index)), index)
        self.trial.watch.touch(given)
        return Slot(index, given, given)

    def _stride(self, index: Any, path: tuple[Any, ...]) -> int | None:
        """Return what the integers at some place in the entries grow by, if that stays the same."""
        if not stride_of(index) or self.trial.lists.get(id(self.items)) is not self:
            return None
        entries = self.items[index.value :: index.stride][: self.trial.numbers.steps]
        try:
            numbers = [_inside(entry, path) for entry in entries] if path else entries
        except LookupError:
            return None
        if not {*map(type, numbers)} <= {int, np.int64}:
            return None
        strides = {int(b) - int(a) for a, b in pairwise(numbers)}
        return strides.pop() if len(strides) == 1 else None

    def _stand_in_for(self, item: Any, index: Any, *path: Any) -> Any:
        if isinstance(item, Tensor):
            check_tensor(item)
            return self.trial.stand_in_for(item)
        if self._numbers and type(item) in (bool, int, float):
            return self.trial.items.stand_in_for(item, self._numbers.device)
        if type(item) in (int, np.int64) and (stride := self._stride(index, path)):
            number = affine(int(item), stride)  # as in a loop over `list(range(n))[::-1]`
            return number if type(item) is int else self.trial.numbers.apply(np.int64, number)
        if isinstance(item, NUMBERS):
            self.trial.numbers.computed.append(number := Varying(item))
            return number
        if isinstance(item, nn.Module):
            stop(NoTimeLoop("goes over layers"))
        if (parts := parts_of(item)) is None:
            return item
        if self.trial.is_changed(item):
            refuse("reads an entry of a list that it also changes")
        return self.trial.copy_of(
            item, {k: self._stand_in_for(x, index, *path, k) for k, x in parts.items()}
        )

    def _leaves(self, given: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Any]]:
        """Yield the keys that lead to each part of a stand-in which is no container, and that."""
        if (parts := parts_of(given)) is None:
            yield path, given
        else:
            for key, part in parts.items():
                yield from self._leaves(part, (*path, key))

    def _is_like(self, first: Any, other: Any) -> bool:
        """Whether one stand-in can serve for two entries."""
        if type(first) is not type(other):
            return False
        if isinstance(first, Tensor):
            is_plain = other.layout == torch.strided and not vars(other)
            is_alike = is_plain and are_alike(first, other) and first.stride() == other.stride()
            return is_alike and first.requires_grad == other.requires_grad
        if (parts := parts_of(first)) is None:
            return isinstance(first, NUMBERS) or same(first, other)
        is_changed = not isinstance(other, tuple) and self.trial.is_changed(other)
        if is_changed or (others := parts_of(other)) is None:
            return False
        return [*parts] == [*others] and all(map(self._is_like, parts.values(), others.values()))

    def _as_input(self, slot: Slot, flow: Flow) -> None:
        first, keys = self.entry(value_of(slot.index)), _keys(self.trial)
        has_tensors = any(isinstance(x, Tensor) for _, x in self._leaves(slot.given))

        def limit(ahead: Ahead) -> None:
            entries = map(self.entry, ahead.column(slot.index))
            is_like = lambda x: id(x) not in keys and self._is_like(first, x)  # noqa: E731
            unlike = (k for k, x in enumerate(entries) if not is_like(x))
            ahead.steps = next(unlike, ahead.steps)
            if has_tensors and (changed := self.trial.changed_storages):
                leaves = leaves_of([*map(self.entry, ahead.column(slot.index))])
                if any(isinstance(x, Tensor) and storage_of(x) in changed for x in leaves):
                    refuse("writes to a tensor that it also reads from a list")

        flow.limits.append(limit)
        for path, given in self._leaves(slot.given):
            if has_tensor(given):
                refuse("reads the old entries of a list that it adds tensors' values to")
            if type(given) is Varying and not (given.stride or given.function):
                items = self.items[::-1] if self.growth < 0 else copy.copy(self.items)
                given.function, given.arguments = _at, (items, slot.index, *path)
            elif isinstance(given, Tensor):
                flow.inputs.append(self._input(slot.index, path, given))

    def _input(self, index: Any, path: Sequence[Any], given: Tensor) -> Input:
        source, counts_from_back = self.trial.flow.source(self.items), self.growth < 0

        def each(ahead: Ahead, objects: list[Any]) -> list[Tensor]:
            items = source(objects)[::-1] if counts_from_back else source(objects)
            return [_at(items, position, *path) for position in ahead.column(index)]

        return Input(given, lambda *given: torch.stack(each(*given)), each)

    def _as_carry(self, slot: Slot, after: Any, flow: Flow) -> None:
        original = self.entry(slot.index.value)
        found, left = dict(self._leaves(slot.given)), dict(self._leaves(after))
        if found.keys() != left.keys() or (parts_of(after) and type(after) is not type(original)):
            raise Unsteady("reads back entries of a list whose structure changes")
        for path, given in found.items():
            if isinstance(given, Tensor):
                flow.carry(_inside(original, path), given, left[path], is_variable=False)
            elif type(given) is Varying and type(value_of(left[path])) is type(given.value):
                self._carry_number(given, left[path], flow)
            elif type(given) is Varying or not same(given, left[path]):
                raise Unsteady("reads back entries of a list whose type changes")

    def _carry_number(self, given: Varying, after: Any, flow: Flow) -> None:
        if has_tensor(after) and not self._numbers:
            layout = Listed(self.growth, Item(after.tensor.device))
            if self.trial.state.mark(
                lambda x: type(x) is ListStandIn and x.entries is self, layout
            ):
                raise Learnt
        if has_tensor(given):
            flow.carry(given.tensor, given.tensor, has_tensor(after) and after.tensor, False)
        else:
            numbers = self.trial.numbers
            numbers.computed[:] = [x for x in numbers.computed if x is not given]
            numbers.counters.append((given, after))

    def connect(self, flow: Flow) -> None:
        if self.added != abs(self.growth):
            raise Unsteady("adds to a list in a way that changes from step to step")
        super().connect(flow)
        for slot in self.written:
            for position in self._constants:
                steps, rest = divmod(position - slot.index.value, stride_of(slot.index) or 1)
                if not rest and steps >= 0:
                    self.trial.numbers.hold(steps)

    def copied(self) -> "ListStandIn":
        """Return the stand-in for a new list, after which the old one may not be used."""
        self.copies += 1
        return ListStandIn(self)


class ListStandIn:
    """What the step of a trial has in the place of a list or tuple that it changes."""

    __slots__ = ("_copies", "entries")

    def __init__(self, entries: Entries) -> None:
        self.entries, self._copies = entries, entries.copies

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.entries.items)  # for `isinstance`

    def current(self) -> Entries:
        """Return its entries, unless it stands for a list that has since been copied."""
        if self.entries.copies != self._copies:
            refuse("uses a list both before and after it makes a longer copy")
        return self.entries

    def __getitem__(self, index: Any) -> Any:
        return self.current().get(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.current().set(index, value)

    def __bool__(self) -> bool:
        return bool(self.current().length)

    def append(self, value: Any) -> None:
        self.current().add([value], at_front=False)

    def extend(self, values: Iterable[Any]) -> None:
        self.current().add([*values], at_front=False)

    def insert(self, position: Any, value: Any) -> None:
        if type(position) is not int or position:
            refuse("inserts into the middle of a list")
        self.current().add([value], at_front=True)

    def __iadd__(self, values: Any) -> "ListStandIn":
        if type(self.entries.items) is tuple:
            return self + values
        self.extend(values)
        return self

    def __add__(self, values: Any) -> "ListStandIn":
        self.extend(values)
        return self.entries.copied()

    def __radd__(self, values: Any) -> "ListStandIn":
        self.current().add(values[::-1], at_front=True)
        return self.entries.copied()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        refuse("uses the whole of a list that it adds to")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        refuse("uses the whole of a list that it adds to")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(list, name):
            raise AttributeError(name)
        self._refuse()

    __len__ = __iter__ = __reversed__ = __contains__ = __delitem__ = __mul__ = __repr__ = _refuse
    __eq__ = __ne__ = __hash__ = __reduce_ex__ = _refuse
