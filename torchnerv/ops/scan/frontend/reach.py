"""Finds the Python objects that a step can reach, and so might change.

The search starts from the step. It follows closures, containers, and those globals and attributes
that the code on the way names. The code of torch, NumPy and the standard library is trusted to
keep no state. This is done at every call, so what is known of a class is worked out only once.
"""

import dis
import gc
import logging
import random
import sys
import threading
import weakref
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchnerv._compat import HOOK_TABLES, MEMBER_TABLES, global_hooks

MAX_OBJECTS = 20_000

GENERATORS = random.Random, np.random.RandomState, np.random.BitGenerator
NUMBERS = {bool, int, float, complex, str, bytes}
_ATOMS = {*NUMBERS, type(None), range, slice, torch.dtype, torch.device, torch.Size, CodeType}
_TABLES = {dict, OrderedDict, set}
_TRUSTED = {"torch", "torchnerv", "numpy", *sys.stdlib_module_names}
_WITH_HIDDEN_STATE = {"time", "datetime", "os", "posix", "nt", "secrets", "uuid", "sys"}
_SPECIAL = """call getattr getattribute setattr delattr get set getitem setitem delitem contains
iter next len bool enter exit float int index neg pos abs invert round missing reversed eq ne lt
le gt ge hash str format copy deepcopy torch_function"""
_BINARY = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
_CALLED_UNNAMED = {"forward", "backward", "setup_context", *HOOK_TABLES}
_CALLED_UNNAMED |= {f"__{name}__" for name in _SPECIAL.split()}
_CALLED_UNNAMED |= {f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i")}
_CONSTRUCTORS = "__init__", "__new__", "__post_init__"
_LISTINGS = "children", "modules", "parameters", "buffers"
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "get_submodule", *MEMBER_TABLES}
_REFLECTION |= {*_LISTINGS, *(f"named_{name}" for name in _LISTINGS)}
_ADVANCING = {"next", "send", "read", "readline", "write"}

Visitor = Callable[["Reach", Any], None]


@lru_cache(maxsize=1024)
def _is_trusted(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _TRUSTED


class _Code(NamedTuple):
    """What a function's code may look up and import, and whether it may set a global."""

    names: frozenset[str]
    imports: frozenset[str]
    sets_globals: bool


@lru_cache(maxsize=4096)
def _read(code: CodeType) -> _Code:
    inner = [_read(item) for item in code.co_consts if isinstance(item, CodeType)]
    texts = (item for item in code.co_consts if isinstance(item, str) and item.isidentifier())
    names = frozenset(code.co_names).union(texts, *(own.names for own in inner))
    steps = list(dis.get_instructions(code))
    imports = frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME")
    stores = "globals" in names or any(
        step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in steps
    )
    return _Code(
        names,
        imports.union(*(own.imports for own in inner)),
        stores or any(own.sets_globals for own in inner),
    )


def _package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__module__") or namespace.get("__name__")).partition(".")[0]


@lru_cache(maxsize=1024)
def _own_classes(kind: type) -> tuple[type, ...]:
    """Return those among a class's bases whose code is not trusted."""
    return tuple(base for base in kind.__mro__ if not _is_trusted(base.__module__))


def in_slot(item: Any, descriptor: Any) -> Any:
    """Return what an object has in one of its `__slots__`, or None."""
    with suppress(AttributeError):
        return descriptor.__get__(item)
    return None


class Reach:
    """All that some `roots` can reach.

    Attributes:
        seen: Those objects, by their ids.
        holders: The dicts, lists, sets, deques and closure cells among them.
        classes: The classes among them whose code is not trusted.
        hidden: Generators, iterators, arrays and the like, whose contents are no Python objects.
        slots: Each object that has `__slots__`, with one of their descriptors.
        names: All that the code among them mentions.
        is_partial: Whether some have state that cannot be read, or they were too many.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.seen: dict[int, Any] = {}
        self.holders: list[Any] = []
        self.classes: set[type] = set()
        self.hidden: list[Any] = []
        self.slots: list[tuple[Any, Any]] = []
        self.names, self.is_partial = set(_CALLED_UNNAMED), False
        self._iterators: list[Any] = []
        self._attributes: list[dict[str, Any]] = []  # of instances, to be followed by name
        self._namespaces: list[dict[str, Any]] = []  # of classes and modules, likewise
        self._reflecting: set[str] = set()  # packages whose code may call any of their methods
        self._found = [*roots, *global_hooks()]
        if threading.active_count() == 1:  # else another thread may draw from them meanwhile
            self._global_generators()
        while self._visit_found():
            self._follow_names()

    @property
    def iterator(self) -> Any:
        """An iterator that the code may advance, which could be neither seen nor undone."""
        return self._iterators[0] if self._iterators and self.names & _ADVANCING else None

    def _visit_found(self) -> bool:
        """Visit all that needs no new name to be found, and return whether there was any."""
        seen, before = self.seen, len(self.seen)
        while found := {
            id(x): x for x in self._found if type(x) not in _ATOMS and id(x) not in seen
        }:
            if len(seen) > MAX_OBJECTS:
                self.is_partial = True
                return False
            self._found = []
            seen |= found
            for item in found.values():
                if visit := _visitor(type(item)):  # type: ignore[arg-type]
                    visit(self, item)
        return len(seen) > before

    def _follow_names(self) -> None:
        names, self._found = self.names, []
        if not names.isdisjoint(_REFLECTION):
            self._found, self._attributes = gc.get_referents(*self._attributes), []
        for own in self._attributes + self._namespaces:
            self._found += map(own.get, names.intersection(own))
        for own in self._namespaces if self._reflecting else ():
            if _package(own) in self._reflecting and "__module__" in own:
                self._found += [
                    x for name, x in own.items() if type(x) is FunctionType and name[:2] != "__"
                ]
        if "random" in names:
            self._global_generators()

    def _global_generators(self) -> None:
        self._found += random.random.__self__, np.random.get_bit_generator()  # type: ignore[attr-defined]

    def _wrapper(self, item: Any) -> None:
        self._found += [x for x in gc.get_referents(item) if x is not type(item)]

    def _container(self, item: Any) -> None:
        self.holders.append(item)
        self._found += gc.get_referents(item)

    def _hidden(self, item: Any) -> None:
        self.hidden.append(item)
        if isinstance(item, ContextVar):
            self._found.append(item.get(None))

    def _iterator(self, item: Any) -> None:
        self._iterators.append(item)
        self.hidden.append(item)
        self.is_partial = True

    def _function(self, function: FunctionType) -> None:
        self._found += function.__closure__ or ()
        if not _is_trusted(function.__globals__.get("__name__")):
            names, imports, stores = _read(function.__code__)
            self.names |= names
            self._found += map(sys.modules.get, imports)
            if "getattr" in names:
                self._reflecting.add(_package(function.__globals__))
            self._found += map(function.__globals__.get, names)
            self._found += function.__defaults__, function.__kwdefaults__
            self._attributes_of(function)
            if stores:
                self.holders.append(function.__globals__)

    def _builtin(self, function: Any) -> None:
        self._found.append(function.__self__)
        self.names |= _ADVANCING & {function.__name__.strip("_")}

    def _module(self, module: ModuleType) -> None:
        name = vars(module).get("__name__")
        if name in ("random", "numpy.random"):
            self._global_generators()
        elif not _is_trusted(name):
            self.holders.append(vars(module))
            self._namespaces.append(vars(module))
        self.is_partial |= name in _WITH_HIDDEN_STATE

    def _methods(self, item: Any) -> None:
        for base in _own_classes(item if isinstance(item, type) else type(item)):
            if base not in self.classes:
                self.classes.add(base)
                self.holders += (own := gc.get_referents(vars(base)))
                self._namespaces += own

    def _constructors(self, item: type) -> None:
        self._found += [
            vars(base).get(name) for base in _own_classes(item) for name in _CONSTRUCTORS
        ]

    def _attributes_of(self, item: Any) -> None:
        """Watch an object's attributes, and follow those that the code names."""
        self.holders.append(own := item.__dict__)
        if own:
            self._attributes.append(own)

    def _members(self, layer: nn.Module) -> None:
        tables = [own for own in map(vars(layer).get, MEMBER_TABLES) if type(own) in _TABLES]
        self.holders += tables
        self._attributes += filter(None, tables)

    def _all_attributes(self, item: Any) -> None:
        self._found.append(item.__dict__)
        self._wrapper(item)  # as for the results that `lru_cache` keeps

    def _torch_layer(self, layer: nn.Module) -> None:
        """Follow all that a layer has, but for its many empty tables of hooks."""
        self.holders.append(own := vars(layer))
        self._found += [x for x in own.values() if type(x) not in _TABLES or x]

    def _slots(self, item: Any, descriptors: list[Any]) -> None:
        self.slots += [(item, descriptor) for descriptor in descriptors]
        self._found += [in_slot(item, descriptor) for descriptor in descriptors]


def _attribute_visitors(kind: type) -> list[Visitor]:
    own = _own_classes(kind)
    members = [x for base in own for x in vars(base).values() if type(x) is MemberDescriptorType]
    visitors: list[Visitor] = [Reach._methods] * bool(own)
    visitors += [partial(Reach._slots, descriptors=members)] * bool(members)
    has_dict = kind.__dictoffset__ != 0 or issubclass(kind, threading.local)
    if issubclass(kind, nn.Module):
        # Torch's own code may use any attribute of a layer that it defines.
        layers = [base for base in kind.__mro__ if base not in own and issubclass(base, nn.Module)]
        return visitors + (
            [Reach._torch_layer] if len(layers) > 1 else [Reach._attributes_of, Reach._members]
        )
    if has_dict:
        return [*visitors, Reach._attributes_of if own else Reach._all_attributes]
    return visitors if members else [*visitors, Reach._wrapper]


@lru_cache(maxsize=1024)
def _visitor(kind: type) -> Visitor | None:
    """Return what follows an instance of a class. Tensors are left to the recorder."""
    if kind in (dict, OrderedDict, list, set, deque, CellType):
        return Reach._container
    alone: list[tuple[Any, Visitor | None]] = [
        (Tensor | np.number | np.bool_ | logging.Logger, None),
        (FunctionType, Reach._function),
        (BuiltinFunctionType | MethodWrapperType, Reach._builtin),
        (np.random.Generator, lambda reach, item: reach._found.append(item.bit_generator)),
        (MethodType | staticmethod | classmethod | property, Reach._wrapper),
        (weakref.ref, lambda reach, item: reach._found.append(item())),
        (ModuleType, Reach._module),
        ((*GENERATORS, np.ndarray, np.void, bytearray, array, ContextVar), Reach._hidden),
    ]
    for base, visitor in alone:
        if issubclass(kind, base):
            return visitor
    visitors = (
        [Reach._methods, Reach._constructors]
        if issubclass(kind, type)
        else _attribute_visitors(kind)
    )
    beside: list[tuple[Any, Visitor]] = [
        (dict | list | set | deque, Reach._container),
        (tuple | partial, Reach._wrapper),
        (Iterator, Reach._iterator),
    ]
    visitors += [
        visitor for base, visitor in beside if issubclass(kind, base) and visitor not in visitors
    ]

    def visit(reach: Reach, item: Any) -> None:
        for visitor in visitors:
            visitor(reach, item)

    return visitors[0] if len(visitors) == 1 else visit
