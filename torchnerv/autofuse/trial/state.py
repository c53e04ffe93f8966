"""The variables, attributes and entries that a step replaces, with their stand-ins for a trial."""

import operator
from collections import deque
from collections.abc import Callable
from functools import partial
from types import CellType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from torchnerv.autofuse.trial.arrays import Array, may_be_filled
from torchnerv.autofuse.trial.context import Learnt, Unsteady, refuse, stop
from torchnerv.autofuse.trial.flow import Effect, Results
from torchnerv.autofuse.trial.growth import GrowingTensor, Growth
from torchnerv.autofuse.trial.layouts import (
    Count,
    Grown,
    Item,
    Kind,
    Layout,
    Listed,
    Place,
    covering,
    growth_of,
)
from torchnerv.autofuse.trial.lists import Entries, ListStandIn
from torchnerv.autofuse.trial.numbers import NUMBERS, Varying
from torchnerv.autofuse.trial.structures import count_in, holders_of, maker_of, parts_of
from torchnerv.compiler.frontend.effects.captured_state import load, store
from torchnerv.compiler.frontend.effects.snapshot import ABSENT, Change
from torchnerv.compiler.frontend.recording.trace import check_tensor
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.fusing.record import side_effect


class Unread:
    """Stands for a value that is another at each step, and that no kernel can carry."""

    __slots__ = ()

    def refuse_reading(self, *_: Any, **__: Any) -> NoReturn:
        stop(Unsteady("reads an object that it replaces, and that is no tensor or number"))

    def __getattr__(self, name: str) -> Any:
        self.refuse_reading()

    __bool__ = __len__ = __iter__ = __getitem__ = __call__ = __eq__ = __hash__ = __repr__ = (
        refuse_reading
    )


class _Entry(NamedTuple):
    place: Place
    original: Any
    given: Any


class State:
    """Puts stand-ins in the places that a trial's hints name.

    Attributes:
        lists: The entries of each list that has a stand-in, by its id.
        growths: Likewise for each tensor that grows.
        arrays: The stand-in of each NumPy array that is filled, by that array's id.
        written: The original of each stand-in that may be written to, by that one's id.
        containers: The ids of the copies that hold stand-ins.
    """

    def __init__(self, trial: Any) -> None:
        self._trial = trial
        self._entries: list[_Entry] = []
        self._afters: list[Any] = []
        self._stand_ins: dict[int, ListStandIn] = {}
        self.lists: dict[int, Entries] = {}
        self.growths: list[Growth] = []
        self.arrays: dict[int, Array] = {}
        self.written: dict[int, Tensor] = {}
        self.containers: set[int] = set()

    def install(self) -> None:
        for place in self._trial.hints.places.values():
            original = load(place.holder, place.key)
            self._entries.append(_Entry(place, original, self._stand_in(place.layout, original)))
        for place, _, given in self._entries:
            store(place.holder, place.key, given)

    def read_afters(self) -> None:
        """Note what the step has left in those places."""
        self._afters = [load(place.holder, place.key) for place, *_ in self._entries]

    def close(self) -> None:
        """End the step's record with the work that its stand-ins need."""
        for place, _, given in self._entries if self.growths else ():
            _close_growths(place.layout, given, load(place.holder, place.key))

    def uninstall(self) -> None:
        for place, original, _ in self._entries:
            store(place.holder, place.key, original)

    def _stand_in(self, layout: Layout, item: Any) -> Any:
        trial = self._trial
        match layout:
            case Kind.TENSOR | Kind.WRITTEN if isinstance(item, Tensor):
                check_tensor(item)
                given = trial.stand_in_for(item, is_written=layout is Kind.WRITTEN)
                if layout is Kind.WRITTEN:
                    self.written[id(given)] = item
                return given
            case Count(stride) if type(item) is int:
                return Varying(item, stride)
            case Kind.NUMBER if isinstance(item, NUMBERS) and not isinstance(item, bool):
                return Varying(item)
            case Item(device) if type(item) in (bool, int, float):
                return trial.items.stand_in_for(item, device)
            case Kind.FILLED if may_be_filled(item):
                return self.arrays.setdefault(id(item), Array(torch.from_numpy(item)))
            case Kind.UNREAD if item is not None and item is not ABSENT:
                return Unread()
            case Listed(growth, numbers) if type(item) in (list, tuple):
                if (key := id(item) if type(item) is list else -len(self.lists)) not in self.lists:
                    self.lists[key] = Entries(trial, item, growth, numbers)
                    self._stand_ins[key] = ListStandIn(self.lists[key])
                return self._stand_ins[key]
            case Grown(axis, growth) if type(item) is Tensor and axis < item.dim():
                self.growths.append(Growth(trial, item, axis, growth))
                return GrowingTensor(self.growths[-1])
            case dict() if (parts := parts_of(item)) is not None and layout.keys() <= parts.keys():
                own = {key: self._stand_in(part, parts[key]) for key, part in layout.items()}
                self.containers.add(id(copy := trial.copy_of(item, parts | own)))
                return copy
        raise Unsteady("has a variable or an attribute whose type changes from step to step")

    def learn(self, changes: list[Change]) -> None:
        """Raise `Learnt` if the step has changed more than the hints say, or else refuse that."""
        trial, hints, has_learnt = self._trial, self._trial.hints, False
        for (place, _, given), after in zip(self._entries, self._afters, strict=True):
            has_learnt |= hints.add(place.holder, place.key, covering(place.layout, given, after))
        known = {(id(place.holder), place.key) for place, *_ in self._entries}
        changes = [own for own in changes if (id(own.holder), own.key) not in known]
        dropped = self._dropped(changes)
        changes = [own for own in changes if id(own.holder) not in dropped]
        grown = {id(x.holder): x.holder for x in changes if x.before is ABSENT}
        grown = {key: holder for key, holder in grown.items() if type(holder) is list}
        for change in changes:
            holder, key, before, after = change
            if id(holder) in trial.copies:
                raise Unsupported("changes a container that another step has made")
            if id(holder) not in grown:
                if not _is_place(change):
                    kind = Unsteady if before is ABSENT else Unsupported
                    raise kind(side_effect([change]).reason)
                has_learnt |= hints.add(holder, key, covering(None, before, after))
        if not has_learnt:
            for key, holder in grown.items():
                before = trial.watch.snapshot.holders[key][1]
                after = dict(enumerate(before))
                after |= {own.key: own.after for own in changes if own.holder is holder}
                if (layout := growth_of(before, [*after.values()])) is None:
                    raise Unsupported("reorders a list that it adds to")
                has_learnt |= self.mark(partial(operator.is_, holder), layout)
        if has_learnt:
            hints.forget_writes()
            raise Learnt
        if grown:
            raise Unsupported("adds to a list that it has from a default or a bound method")
        for key, entries in self.lists.items():
            if key in trial.watch.seen:
                if not self.mark(partial(operator.is_, entries.items), Listed(entries.growth)):
                    raise Unsupported(
                        "uses a list that it adds to in a way that cannot be followed"
                    )
                raise Learnt

    def _dropped(self, changes: list[Change]) -> set[int]:
        """Return the holders of the containers that nothing can see once the step has ended.

        A step may change its state and then return a new one, as in `s["v"] = v; s = s.copy()`.
        That is so if only its variable has the old container, and only that variable the new one.
        """
        trial, changed = self._trial, {id(own.holder) for own in changes}
        left = [*self._afters, *(x.value for own in self.lists.values() for x in own.written)]

        def is_old(item: Any) -> bool:
            return id(item) in trial.watch.seen and id(item) not in trial.copies

        def is_dropped(original: Any, given: Any, after: Any) -> bool:
            if id(original) not in trial.unshared or holders_of(given).isdisjoint(changed):
                return False
            if id(after) in trial.watch.seen or id(after) in trial.copies:
                return False
            return count_in(left, given, is_old) == 0 and count_in(left, after, is_old) == 1

        pairs = zip(self._entries, self._afters, strict=True)
        found = [x.given for x, after in pairs if is_dropped(x.original, x.given, after)]
        # These have no stand-ins yet, so the next trial is to judge them.
        found += (own.before for own in changes if id(own.before) in trial.unshared)
        return {key for own in found if parts_of(own) is not None for key in holders_of(own)}

    def mark(self, is_meant: Callable[[Any], bool], layout: Layout) -> bool:
        """Give a layout to all places where the step has found an object, and say if one is new."""
        trial, is_new = self._trial, False
        found = [(own.place.holder, own.place.key, own.given) for own in self._entries]
        found += (own for own in trial.watch.places() if id(own[0]) not in trial.copies)
        for holder, key, value in found:
            own = self._around(value, is_meant, layout)
            if own is not None and _is_place(Change(holder, key, value, value)):
                is_new |= trial.hints.add(holder, key, own)
        return is_new

    def _around(self, value: Any, is_meant: Callable[[Any], bool], layout: Layout) -> Layout:
        """Return the layout of a value that is an object, or has it where that cannot be set."""
        if is_meant(value):
            return layout
        if not (issubclass(type(value), tuple) or id(value) in self._trial.copies):
            return None
        parts = {
            key: self._around(x, is_meant, layout) for key, x in (parts_of(value) or {}).items()
        }
        return {key: own for key, own in parts.items() if own is not None} or None

    def connect(self, read: set[int]) -> None:
        """Add the carries and counters, given the ids of the tensors that the step has used."""
        for (place, original, given), after in zip(self._entries, self._afters, strict=True):
            self._connect(place.layout, original, given, after, read)

    def _connect(self, layout: Layout, original: Any, given: Any, after: Any, read: Any) -> None:
        if isinstance(layout, dict):
            parts: Any = [*map(parts_of, (original, given, after))]
            for key, own in layout.items():
                self._connect(own, *(part[key] for part in parts), read)  # type: ignore[call-arg]
        elif isinstance(layout, Item):
            self._trial.flow.carry(given.tensor, given.tensor, after.tensor, is_variable=True)
        elif layout is Kind.NUMBER:
            self._trial.numbers.counters.append((given, after))
        elif layout in (Kind.TENSOR, Kind.WRITTEN):
            if id(given) in read or not isinstance(after, Tensor):
                self._trial.flow.carry(original, given, after, is_variable=True)
        elif isinstance(layout, Listed):
            if type(after) is not type(given) or after.current() is not given.entries:
                refuse("replaces a list that it also makes longer")
        elif layout is Kind.UNREAD and (after is None or type(after) is not type(original)):
            raise Unsteady("has a variable or an attribute whose type changes from step to step")

    def left(self) -> list[Any]:
        """Return what the step has left in the places."""
        return self._afters

    def counting_attributes(self) -> list[tuple[Place, Varying]]:
        """Return the entries of dicts that have changing numbers with no stride, and those."""
        numbers = (own for own in self._entries if own.place.layout is Kind.NUMBER)
        return [(place, given) for place, _, given in numbers if type(place.holder) is dict]

    def originals(self) -> list[Any]:
        """Return what the places had before the trial."""
        return [own.original for own in self._entries]

    def put(self) -> Effect:
        """Return what leaves in each place what the kernel's last step would have left there."""
        source, pairs = self._trial.flow.source, zip(self._entries, self._afters, strict=True)
        places = [
            (source(holder), key, self._last(layout, original, given, after))
            for ((holder, key, layout), original, given), after in pairs
        ]

        def put(results: Results) -> None:
            for holder, key, last in places:
                store(holder(results.objects), key, last(results))

        return put

    def _last(self, layout: Layout, original: Any, given: Any, after: Any) -> Effect:
        """Return what gives the last value in a place, or in a part of one."""
        if isinstance(layout, dict) and after is not given:
            olds, givens, afters = (parts_of(own) or {} for own in (original, given, after))
            lasts = {k: self._last(layout.get(k), olds[k], givens[k], afters[k]) for k in afters}
            make = maker_of(after)
            return lambda results: make({key: last(results) for key, last in lasts.items()})
        if isinstance(layout, Grown):
            return given.growth.grown()
        if isinstance(layout, Item):
            kind, tensor = type(original), given.tensor
            return lambda results: kind(results.lasts.get(id(tensor), tensor).item())
        if isinstance(layout, Count) or layout is Kind.NUMBER:
            return lambda results: results.ahead.column(after)[-1]
        key = id(given.entries if isinstance(layout, Listed) else given)
        source = self._trial.flow.source(original)
        return lambda results: results.lasts.get(key, source(results.objects))


def _close_growths(layout: Layout, given: Any, after: Any) -> None:
    if isinstance(layout, Grown):
        given.growth.close(after)
    elif isinstance(layout, dict):
        old, new = (parts_of(own) or {} for own in (given, after))
        for key, own in layout.items():
            _close_growths(own, old[key], new.get(key))


def _is_place(change: Change) -> bool:
    """Whether a change is the replacement of an entry, where a stand-in can be put."""
    holder, key, before, after = change
    if key is None or before is ABSENT or after is ABSENT:
        return False
    if isinstance(holder, dict):
        return not ("__module__" in holder and "__doc__" in holder)  # which is a class's
    return type(holder) in (list, deque, CellType)
