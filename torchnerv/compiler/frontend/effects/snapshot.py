"""Remembers the state of Python objects, to tell later what has changed and to undo that."""

import gc
import operator
import pickle
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from types import CellType
from typing import Any, NamedTuple

import numpy as np

GENERATORS = random.Random, np.random.RandomState, np.random.BitGenerator
CACHED_FUNCTION = type(cache(print))
NUMBERS = {bool, int, float, complex, str, bytes}
ABSENT: Any = object()
"""Stands for an entry that is not there."""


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


class Probe(NamedTuple):
    """A way to read state that is in no container, and to put it back."""

    owner: Any
    read: Callable[[], Any]
    restore: Callable[[Any], Any]


def generator_probe(item: Any) -> Probe:
    """Return the probe of one of Python's or NumPy's random generators."""
    if isinstance(item, random.SystemRandom):
        return Probe(item, object, id)  # it may always have drawn
    read, restore = partial(getattr, item, "state"), partial(setattr, item, "state")
    if isinstance(item, random.Random):
        read, restore = partial(item.getstate), partial(item.setstate)
    elif isinstance(item, np.random.RandomState):
        read, restore = partial(item.get_state, False), partial(item.set_state)
    return Probe(item, lambda: pickle.dumps(read()), lambda state: restore(pickle.loads(state)))


def array_probe(item: Any, array: np.ndarray) -> Probe:
    """Return the probe of an object whose memory is that of an array."""
    if array.dtype.hasobject:
        return Probe(item, lambda: _Items(array.flat), partial(operator.setitem, array.flat, ...))

    def restore(before: bytes) -> None:
        array[...] = np.frombuffer(before, array.dtype).reshape(array.shape)

    return Probe(item, array.tobytes, restore)


def bytes_probe(item: Any) -> Probe:
    """Return the probe of a `bytearray` or an `array.array`. A view would keep it from growing."""

    def restore(before: bytes) -> None:
        del item[:]
        (item.extend if isinstance(item, bytearray) else item.frombytes)(before)

    return Probe(item, partial(bytes, item), restore)


def cache_probe(function: Any) -> Probe:
    """Return the probe of an `lru_cache`, which can be put back only if it was empty."""
    return Probe(
        function, lambda: function.cache_info().misses, lambda was: was or function.cache_clear()
    )


def variable_probe(variable: ContextVar[Any]) -> Probe:
    return Probe(variable, partial(variable.get, None), variable.set)


def in_slot(item: Any, descriptor: Any) -> Any:
    """Return what an object has in one of its `__slots__`, or None."""
    with suppress(AttributeError):
        return descriptor.__get__(item)
    return None


def slot_probe(item: Any, descriptor: Any) -> Probe:
    return Probe(item, partial(in_slot, item, descriptor), partial(descriptor.__set__, item))


class _Items(list[Any]):
    """The objects in a NumPy array."""


def same(a: Any, b: Any) -> bool:
    """Whether two values are one object, or equal numbers or texts."""
    if type(a) is type(b) is _Items:
        return all(map(same, a, b))
    return a is b or (type(a) is type(b) and type(a) in NUMBERS and a == b)


def _copy(holder: Any) -> Any:
    if type(holder) is dict:
        return holder.copy()
    if isinstance(holder, dict):
        return dict((OrderedDict if isinstance(holder, OrderedDict) else dict).items(holder))
    return gc.get_referents(holder) if type(holder) is CellType else list(holder)


def _is_unchanged(holder: Any, before: Any) -> bool:
    now = holder if type(holder) in (dict, list) else _copy(holder)
    if not (now and before):
        return not (now or before)
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        return False
    return type(now) is list or all(map(operator.is_, now.values(), before.values()))


def _entries(holder: Any, copy: Any) -> dict[Any, Any]:
    if isinstance(holder, set):
        return {id(item): item for item in copy}
    return copy if type(copy) is dict else dict(enumerate(copy))


def _put_back(holder: Any, before: Any) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = next(iter(before), None)
        if not before:
            del holder.cell_contents
    elif isinstance(holder, dict):
        for key in holder.keys() - ([] if isinstance(holder, OrderedDict) else before.keys()):
            del holder[key]
        for key, value in before.items():
            holder[key] = value
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(before)


class Snapshot:
    """Objects as they were when each was first added.

    A *holder* is a dict, list, set, deque or closure cell. The attributes of an object are a dict.

    Attributes:
        holders: By its id, each one with a copy of its entries.
    """

    def __init__(self) -> None:
        self.holders: dict[int, tuple[Any, Any]] = {}
        self._classes: dict[int, type] = {}  # by the ids of their dicts
        self._probes: list[tuple[Probe, Any]] = []

    def add(self, holder: Any) -> Any:
        """Remember a holder, and return its entries as they were at first, in a dict or a list."""
        if (known := self.holders.get(id(holder))) is None:
            copy = holder.copy() if type(holder) is dict else _copy(holder)
            known = self.holders[id(holder)] = holder, copy
        return known[1]

    def add_class(self, kind: type) -> dict[str, Any]:
        """Remember the attributes of a class, and return the dict that holds them."""
        (holder,) = gc.get_referents(vars(kind))
        self._classes[id(holder)] = kind
        self.add(holder)
        return holder

    def add_probe(self, probe: Probe) -> None:
        self._probes.append((probe, probe.read()))

    def update(self, later: "Snapshot") -> None:
        """Add what another snapshot remembers and this one does not."""
        self.holders = later.holders | self.holders
        self._classes |= later._classes
        self._probes += later._probes

    def had(self, holder: Any, key: Any, value: Any) -> bool:
        """Whether a value that one of the `holders` has now was there at first."""
        try:
            return self.holders[id(holder)][1][key] is value
        except LookupError:
            return False

    def places(self) -> Iterator[tuple[Any, Any, Any]]:
        """Yield the holder, the key and the first value of all that is remembered."""
        for holder, before in self.holders.values():
            for key, value in _entries(holder, before).items():
                yield holder, key, value
        for probe, before in self._probes:
            yield probe.owner, None, before

    def changes(self) -> list[Change]:
        """Return what is no longer as it was."""
        found = []
        for probe, before in self._probes:
            if not same(before, after := probe.read()):
                found.append(Change(probe.owner, None, before, after))
        for holder, before in list(self.holders.values()):
            is_empty = not before and type(holder) is dict and not holder  # as most are
            if not (is_empty or _is_unchanged(holder, before)):
                old, new = _entries(holder, before), _entries(holder, _copy(holder))
                if isinstance(holder, dict) and old.keys() == new.keys() and [*old] != [*new]:
                    found.append(Change(holder, None, old, new))  # its order
                pairs = ((key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new)
                found += (Change(holder, key, a, b) for key, a, b in pairs if not same(a, b))
        return found

    def restore(self) -> None:
        """Undo the changes."""
        changes = self.changes()
        for holder, key, before, _ in changes:
            if kind := self._classes.get(id(holder)):  # or Python's caches would not learn of it
                delattr(kind, key) if before is ABSENT else setattr(kind, key, before)
        changed = {id(change.holder) for change in changes} - self._classes.keys()
        for probe, before in reversed(self._probes):
            if id(probe.owner) in changed:
                probe.restore(before)
        for own in changed & self.holders.keys():
            _put_back(*self.holders[own])
