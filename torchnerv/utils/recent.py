"""A table of bounded size, for results that `functools.lru_cache` cannot compute from their key."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Entry = TypeVar("Entry")


class Recent(Generic[Key, Entry]):
    """Keeps the entries that were put in last. It needs no lock, so a fork cannot find one held."""

    def __init__(self, size: int) -> None:
        self._size, self._entries = size, dict[Key, Entry]()
        self.get = self._entries.get

    def put(self, key: Key, entry: Entry) -> Entry:
        self._entries[key] = entry
        if len(self._entries) > self._size:
            for old in list(self._entries)[: -self._size]:
                self._entries.pop(old, None)  # another thread may have dropped it
        return entry
