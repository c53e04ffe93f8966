"""Lists the objects on which a step depends, in an order that can be followed for another run.

The walk goes into each object that a watch has seen. Of any other it lists only the object itself,
since the step can have learnt no more than that it is there.
"""

import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from functools import partial
from operator import attrgetter
from types import (
    CellType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnerv._compat.calls import OPERATORS
from torchnerv._compat.modules import HOOK_TABLES, MEMBER_TABLES
from torchnerv.compiler.frontend.effects.classes import NATIVE, native_classes, own_classes
from torchnerv.compiler.frontend.effects.objects import ATOMS
from torchnerv.compiler.frontend.effects.snapshot import (
    CACHED_FUNCTION,
    GENERATORS,
    Change,
    in_slot,
)
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.frontend.trust import is_trusted
from torchnerv.loops.graphs.constant_work import NotRepeatable

Reader = Callable[[Any], Iterable[Any]]
"""Returns some of the objects within another, and runs none of the user's code."""

VALUES = ATOMS - {slice, CodeType}
"""The types whose instances are alike if they are equal."""

_MOST_OBJECTS, _MOST_ARRAY_BYTES = 50_000, 2**20
_CONTAINERS: dict[type, tuple[Reader, ...]] = {
    OrderedDict: (OrderedDict.keys, OrderedDict.values),
    defaultdict: (dict.keys, dict.values, lambda items: [items.default_factory]),
    dict: (dict.keys, dict.values),
    deque: (deque.__iter__, lambda items: [items.maxlen]),
    **{kind: (kind.__iter__,) for kind in (list, tuple, set, frozenset)},
}
_WRAPPERS = {CellType, MethodType, MappingProxyType, CACHED_FUNCTION, slice, partial}
_WRAPPERS |= {property, staticmethod, classmethod}
_UNIQUE: Any = type, ModuleType, CodeType, Enum, np.dtype, np.ufunc, MemberDescriptorType
_UNIQUE += GetSetDescriptorType, type(Change.holder)  # the latter is a named tuple's field
_UNIQUE += (ClassMethodDescriptorType,)
_UNIQUE += *GENERATORS, np.random.Generator, torch.Generator, *OPERATORS
_TABLES = *HOOK_TABLES, *MEMBER_TABLES
_parts_of_function = attrgetter("__code__", "__closure__", "__defaults__", "__kwdefaults__")


class Link(NamedTuple):
    """Reads the object at a position, which is of that `kind`, and so lists those up to `end`."""

    position: int
    kind: type
    reader: Reader
    end: int


def is_unique(item: Any) -> bool:
    """Whether an object is like no other, and may be kept alive: a class or a module, say."""
    if (kind := type(item)) is FunctionType:
        has_state = item.__code__.co_freevars not in ((), ("__class__",))
        return is_trusted(item.__globals__.get("__name__")) and not has_state
    if kind in (classmethod, staticmethod, property):
        return is_unique(item.fget if kind is property else item.__func__)
    if kind in NATIVE:
        return isinstance(getattr(item, "__self__", None), ModuleType | type | None)
    return issubclass(kind, _UNIQUE)


def _attributes(item: Any) -> tuple[dict[str, Any]]:
    return (object.__getattribute__(item, "__dict__"),)


def _named(present: Sequence[Any], absent: frozenset[Any], counts: bool, entries: Any) -> Any:
    """Return some values of a dict, whether it lacks other keys, and perhaps its length."""
    lacks = entries.keys().isdisjoint(absent)
    return *map(entries.__getitem__, present), lacks, counts and len(entries)


def _contents(array: Any) -> tuple[Any, ...]:
    is_small = array.nbytes <= _MOST_ARRAY_BYTES
    return array.dtype.str, is_small and array.tobytes(), *array.shape


def _forward(layer: nn.Module) -> Any:
    return getattr(type(layer), "forward", None)


def _is_trusted_module(entries: dict[Any, Any]) -> bool:
    return "__spec__" in entries and is_trusted(entries.get("__name__"))


def _names(watches: Sequence[Watch]) -> frozenset[Any]:
    """Return the keys that the step may have looked up, be it in vain."""
    names: set[Any] = {*_TABLES, "forward", "__call__", "__getattr__"}
    for watch in watches:
        layers = (own for own in watch.seen.values() if issubclass(type(own), nn.Module))
        forwards = (getattr(_forward(own), "__code__", None) for own in layers)
        for code in filter(None, (*watch.codes, *forwards)):
            names.update(code.co_names, (own for own in code.co_consts if type(own) is str))
        names.update(watch.names, (key for _, key, _ in watch.reads))
    return frozenset(names)


class Walk:
    """Goes from some roots through all that a step has come to, or raises `NotRepeatable`.

    Args:
        watches: Of that step, and of its custom gradients.
        whole: The ids of the objects that it has had stand-ins for, which no watch has seen.

    Attributes:
        objects: The roots, and after them what each of the `links` has read.
        entered: The positions of the objects whose insides count, by their ids.
        empty: The positions of the containers and tensors that have no entries or attributes.
    """

    def __init__(self, roots: Sequence[Any], watches: Sequence[Watch], whole: set[int]) -> None:
        self._seen, self._whole = {*whole, *map(id, roots)}, {*whole}
        for watch in watches:
            self._seen.update(watch.seen)
            self._whole.update(watch.snapshot.holders)
        self._names = _names(watches)
        self.objects, self.links = [*roots], list[Link]()
        self.entered: dict[int, int] = {}
        self.empty: list[int] = []
        self._pending = deque(range(len(roots)))
        self._enter_pending()
        seen = watches[0].seen.values()
        others = [own for own in seen if issubclass(type(own), type | ModuleType)]  # as imported
        if any(issubclass(type(own), nn.Module) for own in seen):
            others.append(F)  # which torch's layers call
        others.append(Tensor)  # whose methods a program may replace
        if others := [own for own in others if id(own) not in self.entered]:
            self._read(0, lambda _: others, is_always_entered=True)
            self._enter_pending()

    def _enter_pending(self) -> None:
        while self._pending:
            if id(item := self.objects[position := self._pending.popleft()]) not in self.entered:
                self.entered[id(item)] = position
                self._enter(position, item)

    def positions_of(self, entries: dict[Any, Any], key: Any) -> Iterator[int]:
        """Yield where a dict's value for a key is among the objects."""
        marked = entries | {key: (mark := object())}
        for link in self.links:
            if self.objects[link.position] is entries:
                read = [*link.reader(marked)]
                yield from (link.end - len(read) + k for k, x in enumerate(read) if x is mark)

    def _read(self, position: int, reader: Reader, is_always_entered: bool = False) -> range:
        """List what a reader finds, and return those positions."""
        objects, start = self.objects, len(self.objects)
        objects += reader(objects[position])
        if len(objects) > _MOST_OBJECTS:
            raise NotRepeatable
        self.links.append(Link(position, type(objects[position]), reader, len(objects)))
        for own, item in enumerate(objects[start:], start):
            is_entered = id(item) in self._seen or issubclass(
                type(item), tuple | np.generic | slice
            )
            if (is_entered or is_always_entered) and type(item) not in VALUES:
                self._pending.append(own)
        return range(start, len(objects))

    def _enter(self, position: int, item: Any) -> None:
        if (kind := type(item)) in VALUES:
            return
        if issubclass(kind, type):
            self._class(position, item)
        elif issubclass(kind, ModuleType):
            if vars(item).get("__name__", "").startswith("torch.backends"):
                raise NotRepeatable  # since its settings are kept in compiled code
            self._namespaces(position, _attributes, is_global=True)
        elif is_unique(item):
            pass
        elif kind is FunctionType:
            self._function(position, item)
        elif kind in NATIVE:
            self._read(position, attrgetter("__self__", "__name__"), is_always_entered=True)
        elif kind in _WRAPPERS:
            self._read(position, gc.get_referents, is_always_entered=kind is partial)
        elif issubclass(kind, np.ndarray | np.generic):
            if item.dtype.hasobject or item.nbytes > _MOST_ARRAY_BYTES:
                raise NotRepeatable
            self._read(position, _contents)
        elif issubclass(kind, Tensor) and vars(item):
            self._namespaces(position, _attributes)
        elif issubclass(kind, Tensor) or (kind in (dict, OrderedDict, list) and not item):
            self.empty.append(position)
        else:
            self._instance(position, item)

    def _function(self, position: int, function: FunctionType) -> None:
        self._seen.update(map(id, function.__closure__ or ()))
        self._read(position, _parts_of_function, is_always_entered=True)
        self._namespaces(position, _attributes)
        if not is_trusted(function.__globals__.get("__name__")):
            self._namespaces(position, attrgetter("__globals__", "__builtins__"), is_global=True)

    def _class(self, position: int, kind: type) -> None:
        bases = [kind] if kind is Tensor else own_classes(kind)
        if issubclass(kind, nn.Module):
            bases = [own for own in kind.__mro__ if own in bases or "forward" in vars(own)]
        spaces = [gc.get_referents(vars(base))[0] for base in bases]
        self._namespaces(position, lambda _: spaces)

    def _instance(self, position: int, item: Any) -> None:
        kind = type(item)
        bases = [
            own for own in native_classes(kind) if own not in (object, SimpleNamespace, Generic)
        ]
        container = next((own for own in _CONTAINERS if own in bases), None)
        if any(own not in _CONTAINERS for own in bases):
            raise NotRepeatable  # since it may have state in compiled code
        for reader in _CONTAINERS[container] if container else ():
            self._read(position, reader)
        if kind is container:
            return
        members = (own for base in kind.__mro__ for own in vars(base).values())
        slots = [own for own in members if type(own) is MemberDescriptorType]
        self._read(position, lambda own: [type(own)], is_always_entered=True)
        if slots:
            self._read(position, lambda own: [in_slot(own, slot) for slot in slots])
        if kind.__dictoffset__:
            if issubclass(kind, nn.Module):
                self._seen.update(id(vars(item).get(name)) for name in _TABLES)
                self._seen.add(id(_forward(item)))
            if id(item) in self._whole:
                self._whole.add(id(vars(item)))
            self._namespaces(position, _attributes)

    def _namespaces(self, position: int, reader: Reader, is_global: bool = False) -> None:
        """Read dicts of attributes or of globals, but only as far as the step may have."""
        for own in self._read(position, reader):
            entries = self.objects[own]
            if id(entries) in self.entered or id(entries) in self._seen:
                continue
            if not entries:
                self._pending.append(own)
                continue
            self.entered[id(entries)] = own
            present = [*self._keys(entries)]
            # A new method may be one that no line names, such as `__add__`.
            counts = not is_global or id(entries) in self._whole
            absent = frozenset() if _is_trusted_module(entries) else self._names.difference(present)
            self._read(own, partial(_named, present, absent, counts))

    def _keys(self, entries: dict[Any, Any]) -> Iterator[Any]:
        """Yield the keys of those entries that the step may have read."""
        if _is_trusted_module(entries):
            return iter(entries.keys() & self._names)
        is_whole = id(entries) in self._whole
        return (
            key
            for key, own in entries.items()
            if key in self._names
            or id(own) in self._seen
            or (is_whole and type(own) not in (dict, OrderedDict, set))  # such as unused hooks
        )
