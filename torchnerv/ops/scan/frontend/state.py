"""Notices what a step changes among the Python objects that it can reach.

A step that leaves them as they were will do the same at its next call. The search starts from the
step, and follows closures, containers, and those globals and attributes that the code on the way
names. The code of torch, NumPy and the standard library is trusted to keep no state.
"""

import dis
import gc
import logging
import operator
import pickle
import random
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchnerv._compat import HOOK_TABLES, MEMBER_TABLES, global_hooks

MAX_OBJECTS = 20_000
MAX_ARRAY_BYTES = 1 << 20

_NUMBERS = {bool, int, float, complex, str, bytes}
_ATOMS = {*_NUMBERS, type(None), range, slice, torch.dtype, torch.device, torch.Size, CodeType}
_TRUSTED = {"torch", "torchnerv", "numpy", *sys.stdlib_module_names}
_WITH_HIDDEN_STATE = {"time", "datetime", "os", "posix", "nt", "secrets", "uuid", "sys"}
_CALLED_UNNAMED = {"forward", "backward", "setup_context", *HOOK_TABLES} | {
    f"__{name}__"
    for name in [
        "call",
        "getattr",
        "getattribute",
        "setattr",
        "get",
        "set",
        "getitem",
        "setitem",
        "contains",
        "iter",
        "len",
        "bool",
        "enter",
        "exit",
        "float",
        "int",
        "index",
        "neg",
        "add",
        "radd",
        "iadd",
        "sub",
        "rsub",
        "isub",
        "mul",
        "rmul",
        "imul",
        "truediv",
        "rtruediv",
        "matmul",
        "rmatmul",
        "missing",
    ]
}
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "get_submodule", *MEMBER_TABLES} | {
    prefix + name
    for prefix in ("", "named_")
    for name in ("children", "modules", "parameters", "buffers")
}
_ADVANCING = {"next", "__next__", "send", "read", "readline", "write"}
_ABSENT = object()


def _is_trusted(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _TRUSTED


@lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[frozenset[str], bool]:
    """Return all that a function's code may look up, and whether it may set a global."""
    inner = [_names(item) for item in code.co_consts if isinstance(item, CodeType)]
    texts = (item for item in code.co_consts if isinstance(item, str) and item.isidentifier())
    names = frozenset(code.co_names).union(texts, *(own for own, _ in inner))
    stores = any(i.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for i in dis.get_instructions(code))
    return names, stores or "globals" in names or any(own for _, own in inner)


class _Kind(NamedTuple):
    """What is known of a class.

    Attributes:
        own_classes: Those among its bases whose code is not trusted.
        is_open: Whether trusted code may use any attribute of an instance.
    """

    own_classes: tuple[type, ...]
    is_open: bool
    slots: tuple[Any, ...]


@lru_cache(maxsize=1024)
def _kind(kind: type) -> _Kind:
    own = tuple(base for base in kind.__mro__ if not _is_trusted(base.__module__))
    layers = (base for base in kind.__mro__ if base not in own and base is not nn.Module)
    members = (member for base in own for member in vars(base).values())
    slots = tuple(member for member in members if isinstance(member, MemberDescriptorType))
    return _Kind(own, not own or any(issubclass(base, nn.Module) for base in layers), slots)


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
    """State that the garbage collector cannot list, with a way to read it and to put it back."""

    owner: Any
    read: Callable[[], Any]
    restore: Callable[[Any], Any]
    before: Any


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _NUMBERS and a == b)


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, CellType):
        return dict(enumerate(gc.get_referents(holder)))
    if isinstance(holder, set):
        return {id(item): item for item in list(holder)}
    return dict(holder) if isinstance(holder, dict) else dict(enumerate(list(holder)))


def _put_back(holder: Any, entries: dict[Any, Any]) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = entries.get(0)
    elif isinstance(holder, dict):
        for key in holder.keys() - entries.keys():
            del holder[key]
        dict.update(holder, entries) if type(holder) is dict else holder.update(entries)
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(entries.values())


class Snapshot:
    """The objects that some `roots` can reach, as they are now.

    Attributes:
        seen: Those objects, by their ids.
        is_partial: Whether some have state that cannot be read, or were too many.
        iterator: One that the code may advance, which cannot be seen or undone.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.seen, self.is_partial = dict[int, Any](), False
        self._holders, self._probes, self._iterators = list[Any](), list[_Probe](), list[Any]()
        self._found, self._classes = [*roots, *global_hooks()], set[type]()
        self._names, self._attributes, self._namespaces = set(_CALLED_UNNAMED), [], []  # type: ignore[var-annotated]
        self._search()
        self.iterator = next(iter(self._iterators), None) if self._names & _ADVANCING else None
        self._empty = [holder for holder in self._holders if not holder]
        self._filled = [*filter(None, self._holders)]
        self._before = [*map(_entries, self._filled)]
        self._referents = gc.get_referents(*self._filled)

    def _search(self) -> None:
        seen, names, random_named = self.seen, self._names, False
        while found := [x for x in self._found if type(x) not in _ATOMS and id(x) not in seen]:
            if len(seen) + len(found) > MAX_OBJECTS:
                self.is_partial, found = True, found[: MAX_OBJECTS - len(seen)]
            self._found = []
            for item in found:
                if id(item) not in seen:
                    seen[id(item)] = item
                    _visitor(type(item))(self, item)  # type: ignore[arg-type]
            if not names.isdisjoint(_REFLECTION):
                self._found += [value for own in self._attributes for value in [*own.values()]]
                self._attributes = []
            for own in (*self._attributes, *self._namespaces):
                self._found += map(own.get, names.intersection(own))
            if "random" in names and not random_named:
                random_named = True
                self._global_generators()

    def _global_generators(self) -> None:
        self._found += random.random.__self__, np.random.get_bit_generator()  # type: ignore[attr-defined]

    def _probe(self, owner: Any, read: Callable[[], Any], restore: Callable[[Any], Any]) -> None:
        self._probes.append(_Probe(owner, read, restore, read()))

    def _skip(self, _: Any) -> None:
        """Tensors are watched by the recorder."""

    def _wrapper(self, item: Any) -> None:
        self._found += gc.get_referents(item)

    def _container(self, item: Any) -> None:
        self._holders.append(item)
        if item:
            self._found += gc.get_referents(item)

    def _function(self, function: FunctionType) -> None:
        self._found += function.__closure__ or ()
        if not _is_trusted(function.__globals__.get("__name__")):
            names, stores = _names(function.__code__)
            self._names |= names
            self._found += map(function.__globals__.get, names)
            self._found += function.__defaults__, function.__kwdefaults__, vars(function)
            self._holders += [function.__globals__] * stores

    def _builtin(self, function: BuiltinFunctionType) -> None:
        self._found.append(function.__self__)

    def _module(self, module: ModuleType) -> None:
        name = vars(module).get("__name__")
        if name in ("random", "numpy.random"):
            self._global_generators()
        elif not _is_trusted(name):
            self._holders.append(vars(module))
            self._namespaces.append(vars(module))
        self.is_partial |= name in _WITH_HIDDEN_STATE

    def _methods(self, kind: _Kind) -> None:
        for base in kind.own_classes:
            if base not in self._classes:
                self._classes.add(base)
                self._holders += (own := gc.get_referents(vars(base)))
                self._namespaces += own

    def _class(self, item: type) -> None:
        self._methods(kind := _kind(item))
        made_by = "__init__", "__new__", "__post_init__"
        self._found += (vars(base).get(name) for base in kind.own_classes for name in made_by)

    def _instance(self, item: Any) -> None:
        self._methods(kind := _kind(type(item)))  # type: ignore[arg-type]
        if type(own := getattr(item, "__dict__", None)) is dict:
            tables = [own, *map(own.get, MEMBER_TABLES)] if isinstance(item, nn.Module) else [own]
            tables = [table for table in tables if isinstance(table, dict)]
            self._holders += tables
            if kind.is_open:  # an empty table of hooks is not worth a visit
                inert = () if len(tables) == 1 else map(id, tables)
                self.seen.update(dict.fromkeys(inert))
                self._found += [x for x in gc.get_referents(*tables) if _is_worth_a_visit(x, item)]
            else:
                self._attributes += filter(None, tables)
        for slot in kind.slots:
            self._probe(
                item, partial(getattr, item, slot.__name__, _ABSENT), partial(slot.__set__, item)
            )
            self._found.append(self._probes[-1].before)
        if isinstance(item, dict | list | set | deque):
            self._container(item)
        elif isinstance(item, Iterator):
            self._iterators.append(item)
            self.is_partial = True
        elif isinstance(item, tuple | partial) or (own is None and not kind.slots):
            self._found += (x for x in gc.get_referents(item) if x is not type(item))

    def _generator(self, item: Any) -> None:
        if isinstance(item, random.SystemRandom):
            self._probe(item, object, lambda _: None)  # it may always have drawn
        elif isinstance(item, random.Random):
            self._probe(
                item,
                lambda: pickle.dumps(item.getstate()),
                lambda s: item.setstate(pickle.loads(s)),
            )
        elif isinstance(item, np.random.Generator):
            self._found.append(item.bit_generator)
        elif isinstance(item, np.random.RandomState):
            self._probe(
                item,
                lambda: pickle.dumps(item.get_state(False)),
                lambda s: item.set_state(pickle.loads(s)),
            )
        else:
            self._probe(
                item,
                lambda: pickle.dumps(item.state),
                lambda s: setattr(item, "state", pickle.loads(s)),
            )

    def _array(self, item: Any) -> None:
        values = np.asarray(item if isinstance(item, np.ndarray) else memoryview(item))
        if values.nbytes > MAX_ARRAY_BYTES or values.dtype.hasobject:
            self.is_partial = True
        elif isinstance(item, np.ndarray):
            self._probe(
                item,
                item.tobytes,
                lambda s: np.copyto(item, np.frombuffer(s, item.dtype).reshape(item.shape)),
            )
        else:
            self._probe(
                item,
                partial(bytes, item),
                partial(item.__setitem__, slice(None))
                if isinstance(item, bytearray)
                else lambda s: item.__setitem__(slice(None), array(item.typecode, s)),
            )

    def _context_variable(self, item: ContextVar[Any]) -> None:
        self._probe(
            item,
            partial(item.get, _ABSENT),
            lambda s: item.set(item.get(None) if s is _ABSENT else s),
        )
        self._found.append(item.get(None))

    def names(self, name: str) -> bool:
        """Whether any of the code that was found mentions a name."""
        return name in self._names

    def changes(self) -> list[Change]:
        """Return what is no longer as it was."""
        probed = ((probe, probe.read()) for probe in self._probes)
        found = [
            Change(p.owner, None, p.before, now) for p, now in probed if not _same(p.before, now)
        ]
        now, before = gc.get_referents(*self._filled), self._referents
        if len(now) == len(before) and all(map(operator.is_, now, before)) and not any(self._empty):
            return found
        for holder, old in self._holdings():
            new = _entries(holder)
            pairs = ((key, old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in old | new)
            found += (Change(holder, key, a, b) for key, a, b in pairs if not _same(a, b))
        return found

    def _holdings(self) -> Iterable[tuple[Any, dict[Any, Any]]]:
        pairs = (
            *zip(self._filled, self._before, strict=True),
            *((holder, {}) for holder in self._empty),
        )
        return {id(holder): (holder, entries) for holder, entries in pairs}.values()

    def restore(self) -> None:
        """Undo the changes."""
        changed = {id(change.holder) for change in self.changes()}
        for probe in self._probes:
            if id(probe.owner) in changed:
                probe.restore(probe.before)
        for base in self._classes:  # only `setattr` tells Python's caches
            own = gc.get_referents(vars(base))[0]
            for change in self.changes() if id(own) in changed else ():
                if change.holder is own and change.before is not _ABSENT:
                    setattr(base, change.key, change.before)
                elif change.holder is own:
                    delattr(base, change.key)
        for holder, entries in self._holdings():
            if id(holder) in changed:
                _put_back(holder, entries)

    def attribute_name(self, is_it: Callable[[Tensor], bool]) -> str | None:
        """Return the name under which an object holds a tensor that passes a test."""
        entries = (pair for own in self._before for pair in own.items())
        names = (key for key, x in entries if isinstance(x, Tensor) and is_it(x))
        return next((key for key in names if isinstance(key, str)), None)


GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator


def _is_worth_a_visit(attribute: Any, owner: Any) -> bool:
    """Whether it is anything but one of the many empty tables that each of torch's layers has."""
    return not (
        isinstance(attribute, dict | set) and not attribute and isinstance(owner, nn.Module)
    )


@lru_cache(maxsize=1024)
def _visitor(kind: type) -> Callable[[Snapshot, Any], None]:
    visitors: list[tuple[Any, Callable[[Snapshot, Any], None]]] = [
        (Tensor | np.generic | logging.Logger, Snapshot._skip),
        (FunctionType, Snapshot._function),
        (BuiltinFunctionType, Snapshot._builtin),
        (MethodType | staticmethod | classmethod | property, Snapshot._wrapper),
        (ModuleType, Snapshot._module),
        (type, Snapshot._class),
        (GENERATORS, Snapshot._generator),
        (np.ndarray | bytearray | array, Snapshot._array),
        (ContextVar, Snapshot._context_variable),
    ]
    if kind in (dict, list, set, deque, CellType):
        return Snapshot._container
    if kind in (tuple, frozenset):
        return Snapshot._wrapper
    return next((visit for base, visit in visitors if issubclass(kind, base)), Snapshot._instance)
