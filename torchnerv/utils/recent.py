"""Caches for which `functools.lru_cache` will not do."""

import weakref
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Entry = TypeVar("Entry")


class Recent(Generic[Key, Entry]):
    """Keeps the entries that were put in last. It needs no lock, so a fork cannot find one held."""

    def __init__(self, size: int) -> None:
        self._size, self._entries = size, dict[Key, Entry]()
        self.get, self.values = self._entries.get, self._entries.values

    def put(self, key: Key, entry: Entry) -> Entry:
        self._entries[key] = entry
        if len(self._entries) > self._size:
            for old in list(self._entries)[: -self._size]:
                self._entries.pop(old, None)  # another thread may have dropped it
        return entry


def cache_while_alive(function: Callable[[Key], Entry]) -> Callable[[Key], Entry]:
    """Keep a function's result for each object until that dies. The result must not refer to it."""
    known: dict[int, Entry] = {}

    @wraps(function)
    def cached(item: Key) -> Entry:
        try:
            return known[id(item)]
        except KeyError:
            pass
        weakref.finalize(item, known.pop, id(item), None)
        return known.setdefault(id(item), function(item))

    return cached
