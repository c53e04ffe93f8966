"""Notices what a step changes among the Python objects that it can reach.

A step that leaves them as they were will do the same at its next call.
"""

import ctypes
import gc
import operator
import pickle
import random
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import CellType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchnerv.ops.scan.frontend.reach import GENERATORS, NUMBERS, Reach, in_slot

MAX_ARRAY_BYTES = 1 << 20
_TWISTER_BYTES = 624 * 4 + 4  # its words, and the position among them
_ABSENT = object()


class Change(NamedTuple):
    """An entry that a step has set in a dict, list or closure cell. `key` is None for any other."""

    holder: Any
    key: Any
    before: Any
    after: Any

    def __str__(self) -> str:
        if isinstance(self.holder, CellType):
            return "a variable of its closure"
        return self.key if isinstance(self.key, str) else f"a {type(self.holder).__name__}"


class _Probe(NamedTuple):
    """A way to read state that the garbage collector cannot list, and to put it back."""

    owner: Any
    read: Callable[[], Any]
    restore: Callable[[Any], Any]


def _of_generator(item: Any) -> _Probe:
    if isinstance(item, random.SystemRandom):
        return _Probe(item, object, id)  # it may always have drawn
    if isinstance(item, random.Random):
        return _Probe(item, item.getstate, item.setstate)
    if type(item) is np.random.MT19937:  # NumPy's global one, whose `state` takes long to build
        address = item.ctypes.state_address
        return _Probe(
            item,
            partial(ctypes.string_at, address, _TWISTER_BYTES),
            lambda state: ctypes.memmove(address, state, len(state)),
        )
    read, restore = partial(getattr, item, "state"), partial(setattr, item, "state")
    if isinstance(item, np.random.RandomState):
        read, restore = partial(item.get_state, False), partial(item.set_state)
    return _Probe(item, lambda: pickle.dumps(read()), lambda state: restore(pickle.loads(state)))


def _probe(item: Any) -> _Probe | None:
    if isinstance(item, GENERATORS):
        return _of_generator(item)
    if isinstance(item, Iterator):
        return _Probe(item, partial(operator.length_hint, item), id)  # it cannot be put back
    if isinstance(item, ContextVar):
        return _Probe(item, partial(item.get, None), item.set)
    view = (
        partial(np.asarray, item)
        if isinstance(item, np.ndarray | np.void)
        else lambda: np.asarray(memoryview(item))
    )
    if view().nbytes > MAX_ARRAY_BYTES or view().dtype.hasobject:
        return None

    def restore(before: bytes) -> None:
        view()[...] = np.frombuffer(before, view().dtype).reshape(view().shape)

    return _Probe(item, lambda: view().tobytes(), restore)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in NUMBERS and a == b)


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict.copy(holder)
    if isinstance(holder, CellType):
        return dict(enumerate(gc.get_referents(holder)))
    items = list(holder)
    return dict(
        zip(map(id, items) if isinstance(holder, set) else range(len(items)), items, strict=True)
    )


def _put_back(holder: Any, entries: dict[Any, Any]) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = entries.get(0)
    elif isinstance(holder, dict):
        for key in holder.keys() - ([] if isinstance(holder, OrderedDict) else entries.keys()):
            del holder[key]
        for key, value in entries.items():
            holder[key] = value
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(entries.values())


class Snapshot:
    """The objects that some `roots` can reach, as they are now."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.reach = reach = Reach(roots)
        probes = [*map(_probe, reach.hidden)]
        reach.is_partial |= None in probes
        for item, slot in reach.slots:
            read = partial(in_slot, item, slot)
            probes.append(_Probe(item, read, partial(slot.__set__, item)))
        self._probes = [(probe, probe.read()) for probe in probes if probe]
        self._empty = [holder for holder in reach.holders if not holder]
        self._filled = [*filter(None, reach.holders)]
        self._before = [*map(_entries, self._filled)]
        self._referents = gc.get_referents(*self._filled)

    def _holdings(self) -> Iterable[tuple[Any, dict[Any, Any]]]:
        pairs = *zip(self._filled, self._before, strict=True), *((x, {}) for x in self._empty)
        return {id(holder): (holder, entries) for holder, entries in pairs}.values()

    def changes(self) -> list[Change]:
        """Return what is no longer as it was."""
        probed = ((probe.owner, before, probe.read()) for probe, before in self._probes)
        found = [
            Change(owner, None, a, b)
            for owner, a, b in probed
            if not (a == b if isinstance(owner, GENERATORS) else _same(a, b))
        ]
        now, before = gc.get_referents(*self._filled), self._referents
        if len(now) == len(before) and all(map(operator.is_, now, before)) and not any(self._empty):
            return found
        for holder, old in self._holdings():
            new = _entries(holder)
            if len(old) != len(new) or not all(map(operator.is_, old.values(), new.values())):
                pairs = ((key, old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in old | new)
                if old.keys() == new.keys() and list(old) != list(new) and isinstance(holder, dict):
                    found.append(Change(holder, None, old, new))  # its order
                found += (Change(holder, key, a, b) for key, a, b in pairs if not _same(a, b))
        return found

    def restore(self) -> None:
        """Undo the changes."""
        classes = {id(gc.get_referents(vars(base))[0]): base for base in self.reach.classes}
        changes = self.changes()
        for holder, key, before, _ in changes:
            if base := classes.get(id(holder)):  # only this way do Python's caches learn of it
                delattr(base, key) if before is _ABSENT else setattr(base, key, before)
        changed = {id(change.holder) for change in changes} - classes.keys()
        for probe, before in self._probes:
            if id(probe.owner) in changed:
                probe.restore(before)
        for holder, entries in self._holdings() if changed else ():
            if id(holder) in changed:
                _put_back(holder, entries)

    def held_elsewhere(self, changes: Iterable[Change], ignored: Container[int]) -> set[int]:
        """Return the ids of all that was in another place than these or the `ignored`."""
        places = {(id(change.holder), change.key) for change in changes}
        holdings = (pair for pair in self._holdings() if id(pair[0]) not in ignored)
        found = {
            id(x) for own, old in holdings for key, x in old.items() if (id(own), key) not in places
        }
        tuples = (
            x for x in self.reach.seen.values() if isinstance(x, tuple) and id(x) not in ignored
        )
        return found | {id(x) for own in tuples for x in own} | {id(x) for _, x in self._probes}

    def attribute_name(self, is_it: Callable[[Tensor], bool]) -> str | None:
        """Return the name under which an object holds a tensor that passes a test."""
        entries = (pair for own in self._before for pair in own.items())
        names = (key for key, x in entries if isinstance(x, Tensor) and is_it(x))
        return next((key for key in names if isinstance(key, str)), None)
