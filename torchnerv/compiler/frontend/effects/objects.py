"""The objects that a step comes to, with the state that each had before the step could change it.

An object is *seen* once it is known to have been there before the step: all that is found in a
global, or in another object that is seen. The rest the step has made itself, and may change freely.
An object is *touched* if a line may do anything with it. Its state then goes into the snapshot,
with all that it contains.
"""

import gc
import operator
import random
import threading
import weakref
from abc import ABC, abstractmethod
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnerv._compat.modules import HOOK_TABLES, MEMBER_TABLES, own_children
from torchnerv.compiler.frontend.effects import bytecode, snapshot
from torchnerv.compiler.frontend.effects.classes import (
    NATIVE,
    Unwatched,
    in_class,
    is_transparent,
    native_classes,
    own_classes,
)
from torchnerv.compiler.frontend.effects.snapshot import GENERATORS, NUMBERS, Snapshot
from torchnerv.compiler.frontend.trust import SEEDING, is_pure, is_trusted, seeding, unseen
from torchnerv.utils.recent import cache_while_alive

MAX_OBJECTS = 50_000
MAX_ARRAY_BYTES = 64 << 20

ATOMS = {*NUMBERS, type(None), type(...), range, slice, torch.dtype, torch.device, torch.Size}
ATOMS |= {CodeType, object}
_PLAIN = {*ATOMS, dict, OrderedDict, set}  # all that most layers have
_DESCRIPTORS = {staticmethod, classmethod, property}
_LAZY = {nn.UninitializedParameter, nn.UninitializedBuffer}
_MODULE_METHODS = {name for name in dir(nn.Module) if not name.startswith("__")}
_tables, _hooks = operator.itemgetter(*MEMBER_TABLES), operator.itemgetter(*HOOK_TABLES)
_CALLED_ON_INSTANCES = {"forward", "__call__"}
_CALLED_BY_TORCH = {*_CALLED_ON_INSTANCES, "backward", "setup_context"}

Visitor = Callable[["Objects", Any], None]


class Objects(ABC):
    """The objects that a step has come to so far.

    Args:
        on_tensor: Is given each tensor that is seen, before the step could write to it.

    Attributes:
        seen: Those that were there before the step, by their ids.
        snapshot: Their state before the step could change it.
        reads: The holder, the key and the value of each entry that a path has read.
        opened: The ids of the containers of which the step may have read any entry.
        functions: The ids of the code of the functions that are seen.
        names: The attributes that it may have looked up outside its paths.
        trains_script: Whether it has come to a TorchScript function with gradients on.
    """

    def __init__(self, on_tensor: Callable[[Tensor], Any] | None = None) -> None:
        self.seen: dict[int, Any] = {}
        self.snapshot = Snapshot()
        self.reads: list[tuple[Any, Any, Any]] = []
        self.opened: set[int] = set()
        self.functions: set[int] = set()
        self.on_tensor, self.trains_script = on_tensor, False
        self._touched: set[int] = set()
        self._pending: list[Any] = []
        self.names: set[str] = set()
        self._namespaces: list[Any] = []  # of touched objects, in which those names are looked up
        self._modules: list[nn.Module] = []  # whose members torch's methods have not yet gone to

    @abstractmethod
    def refuse(self, reason: str, cure: str) -> None:
        """Take note of something that the step does, which cannot be compared or undone."""

    def see(self, item: Any) -> None:
        """Note that an object was there before the step. So were a function's closure's."""
        if type(item) in ATOMS or id(item) in self.seen:
            return
        self.seen[id(item)] = item
        if type(item) is FunctionType:
            self.functions.add(id(code := item.__code__))
            if cells := item.__closure__:
                sets_closure = bytecode.read(code).sets_closure
                for cell in cells:
                    if sets_closure:
                        self.snapshot.add(cell)
                    for value in gc.get_referents(cell):
                        if self.read(cell, 0, value):
                            self.see(value)
            if item.__defaults__ or item.__kwdefaults__:
                for default in (*(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values()):
                    self.see(default)
        elif type(item) in _DESCRIPTORS:
            for function in filter(callable, gc.get_referents(item)):
                self.see(function)

    def see_method(self, owner: Any, name: str) -> None:
        """See the method of an object or a class that is running."""
        self.see(in_class(owner if isinstance(owner, type) else type(owner), name)[1])

    def touch(self, *items: Any) -> None:
        """Remember the state of objects that were there before the step, and of their contents."""
        pending, touched = self._pending, self._touched
        pending += items
        while pending:
            if (kind := type(item := pending.pop())) in ATOMS or id(item) in touched:
                continue
            touched.add(id(item))
            self.see(item)
            (_VISITORS.get(kind) or _visitor(kind))(self, item)

    def look_up(self, names: Iterable[str]) -> None:
        """Touch the attributes of these names in all objects that are or will be touched."""
        if new := set(names) - self.names:
            self.names |= new
            for namespace in self._namespaces:
                self._take(namespace, new)
            if self._modules and not _MODULE_METHODS.isdisjoint(new):
                self.touch_members(*self._modules)
                self._modules = []
            self.touch()

    def reflect(self, ends: list[Any]) -> None:
        """Touch every attribute of the objects at the ends of a line's paths."""
        for item in ends:
            if isinstance(item, str):
                self.look_up(item.split("."))
            elif id(item) in self.seen and not isinstance(item, (Tensor, *NATIVE)):
                kind = item if isinstance(item, type) else type(item)
                spaces = [getattr(item, "__dict__", {}), *map(vars, own_classes(kind))]
                if not (isinstance(item, ModuleType) and is_trusted(item.__name__)):
                    self.touch(*(x for own in spaces for x in own.values() if _is_data(x)))

    def read(self, holder: Any, key: Any, value: Any) -> bool:
        """Note that an entry of an old holder is read, and return whether it is old as well."""
        if id(holder) in self.snapshot.holders and not self.snapshot.had(holder, key, value):
            return False
        self.reads.append((holder, key, value))
        return True

    def _take(self, namespace: Any, names: set[str]) -> None:
        for name in namespace.keys() & names:
            if self.read(namespace, name, value := namespace[name]):
                self._pending.append(value)

    def _open(self, namespace: Any) -> None:
        """Let the names that lines look up outside their paths be found in a dict."""
        if namespace:
            self._namespaces.append(namespace)
            if self.names:
                self._take(namespace, self.names)

    def _contents(self, items: Any) -> None:
        if not ATOMS.issuperset(map(type, items)):
            if len(items) + len(self._touched) > MAX_OBJECTS:
                reason = f"uses containers with over {MAX_OBJECTS:,} objects, which it may change"
                self.refuse(reason, "Take what it needs out of them before the loop")
            else:
                self._pending += items

    def _container(self, item: Any) -> None:
        self.opened.add(id(item))
        before = self.snapshot.add(item)
        if type(before) is dict:
            # A table by class, such as that of `copy`, names many that the step does not use.
            self._contents([key for key in before if not isinstance(key, type)])
            self._contents(before.values())
        else:
            self._contents(before)

    def _wrapper(self, item: Any) -> None:
        self._contents([x for x in gc.get_referents(item) if x is not type(item)])

    def _cached_function(self, item: Any) -> None:
        """Touch the results that an `lru_cache` keeps, and notice if it gets one more."""
        self.snapshot.add_probe(snapshot.cache_probe(item))
        for own in gc.get_referents(item):
            if own is not type(item):
                self._contents([*own.values()] if type(own) is dict else [own])

    def _function(self, function: FunctionType) -> None:
        self._open(self._attributes(function))

    def _method(self, method: MethodType) -> None:
        function, owner = method.__func__, method.__self__
        self.see(function)
        self.see(owner)
        if type(function) is not FunctionType or is_trusted(function.__module__):
            self._pending += function, owner
            if isinstance(owner, nn.Module):
                self.touch_members(owner)

    def _native_function(self, function: Any) -> None:
        module, name = getattr(function, "__module__", None), function.__name__
        if name in SEEDING:
            self.refuse(*seeding(name))
        elif module == "builtins" and not is_pure(module, name):
            self.refuse(f"calls {name}, which must run at every step", "Call it outside the loop")
        elif not is_pure(module, name):
            self.refuse(*unseen(name))
        elif module is None:
            self._pending.append(getattr(function, "__self__", None))

    def _scripted(self, function: Any) -> None:
        self.trains_script |= torch.is_grad_enabled()
        self._touched.discard(id(function))  # a later line may call it in the other mode

    def _python_module(self, module: ModuleType) -> None:
        if not is_trusted(vars(module).get("__name__")):
            self._attributes(module)
        self._open(vars(module))

    def _class(self, kind: type) -> None:
        if issubclass(kind, random.Random | torch.Generator):
            self.refuse("makes a random generator", "Make it before the loop")
        elif not is_transparent(kind):
            self.refuse(*unseen(kind.__name__))
        for base in own_classes(kind):
            self._open(own := self.snapshot.add_class(base))
            for name in own.keys() & _CALLED_BY_TORCH:
                self.see(own[name])

    def _attributes(self, item: Any) -> dict[str, Any]:
        """Remember the attributes of an object, and return their dict."""
        self.snapshot.add(own := item.__dict__)
        return own

    def _tensor(self, tensor: Tensor) -> None:
        self.snapshot.add(own := tensor.__dict__)
        if own:
            self._open(own)
        if self.on_tensor:
            self.on_tensor(tensor)

    def _instance(self, item: Any) -> None:
        kind, bases = type(item), own_classes(type(item))
        if kind.__dictoffset__ or isinstance(item, threading.local):
            self._open(own := self._attributes(item))
            if not isinstance(item, nn.Module) and len(bases) < len(kind.__mro__) - 1:
                self._contents([*own.values()])  # code that is not watched may use any
        if bases:
            self._open({"__class__": kind})
        for base in bases:
            self._open(own := gc.get_referents(vars(base))[0])
            for name in own.keys() & _CALLED_ON_INSTANCES:
                self.see(own[name])
            for slot in own.values() if "__slots__" in own else ():
                if type(slot) is MemberDescriptorType:
                    self.snapshot.add_probe(snapshot.slot_probe(item, slot))
                    self._pending.append(snapshot.in_slot(item, slot))

    def _layer(self, layer: nn.Module) -> None:
        """Touch a module and its hooks. Its members are touched when its `forward` goes to them."""
        own = vars(layer)
        for table in _tables(own):
            if before := self.snapshot.add(table):
                values = before.values()
                self.seen.update(zip(map(id, values), values, strict=True))
                self._open(table)
                if not _LAZY.isdisjoint(map(type, values)):
                    self.refuse("has a lazy module, which is not sized yet", "Call it once first")
        self._pending += filter(None, _hooks(own))

    def _own_layer(self, layer: nn.Module) -> None:
        self._instance(layer)
        if _MODULE_METHODS.isdisjoint(self.names):
            self._modules.append(layer)
        else:
            self.touch_members(layer)
        if vars(layer).keys() >= {*MEMBER_TABLES}:  # else `__init__` is still at work
            self._layer(layer)

    def _torch_layer(self, layer: nn.Module) -> None:
        """Torch's own code is not watched, and may use any attribute of a layer that it defines."""
        self._instance(layer)
        self._layer(layer)
        if not _PLAIN.issuperset(map(type, values := self.snapshot.add(vars(layer)).values())):
            for value in values:
                self.see(value)
        self._pending += own_children(layer).values()

    def touch_members(self, *layers: nn.Module) -> None:
        """Touch all that a method of `nn.Module`, such as `apply` or `train`, can go to."""
        found, done = [*layers], set[int]()
        while found:
            if (layer := found.pop()) is not None and id(layer) not in done:
                done.add(id(layer))
                self._pending += layer, *map(vars(layer).get, HOOK_TABLES)
                found += own_children(layer).values()

    def _array(self, item: Any) -> None:
        values = np.asarray(item if isinstance(item, np.ndarray | np.void) else memoryview(item))
        if values.dtype.hasobject:
            self._contents([*values.flat])
        if values.flags.writeable:
            if values.nbytes > MAX_ARRAY_BYTES:
                reason = f"uses an array of over {MAX_ARRAY_BYTES >> 20} MiB, which it may change"
                self.refuse(reason, "Make it read-only, or a tensor")
            elif isinstance(item, bytearray | array):
                self.snapshot.add_probe(snapshot.bytes_probe(item))
            else:
                self.snapshot.add_probe(snapshot.array_probe(item, values))

    def _generator(self, item: Any) -> None:
        self.snapshot.add_probe(snapshot.generator_probe(item))

    def _variable(self, item: ContextVar[Any]) -> None:
        self.snapshot.add_probe(snapshot.variable_probe(item))
        self._pending.append(item.get(None))

    def _iterator(self, item: Any) -> None:
        reason = f"may advance an iterator or a file (a {type(item).__name__})"
        self.refuse(reason, "Pass what it yields in xs")

    def _with_hidden_state(self, item: Any) -> None:
        self.refuse(*unseen(f"a {type(item).__name__}"))


def _is_data(value: Any) -> bool:
    """Whether an attribute may be more than a method, whose own lines are watched if it runs."""
    return not (hasattr(type(value), "__get__") or type(value).__module__ == "_abc")


_BY_BASE: list[tuple[Any, Visitor]] = [
    (Tensor, Objects._tensor),
    (np.number | np.bool_ | np.dtype | MemberDescriptorType, lambda objects, item: None),
    (staticmethod, lambda objects, item: objects._pending.append(item.__func__)),
    (classmethod | property | Unwatched, lambda objects, item: None),
    (type, Objects._class),
    (ModuleType, Objects._python_module),
    (np.random.Generator, lambda objects, item: objects._pending.append(item.bit_generator)),
    (GENERATORS, Objects._generator),
    (torch.jit.ScriptModule, Objects._with_hidden_state),
    (torch.jit.ScriptFunction | torch.ScriptMethod, Objects._scripted),
    (torch.Generator, lambda objects, item: objects._open(vars(torch.Generator))),
    (np.ndarray | np.void | bytearray | array | memoryview, Objects._array),
    (ContextVar, Objects._variable),
    (weakref.ref, lambda objects, item: objects._pending.append(item())),
    (snapshot.CACHED_FUNCTION, Objects._cached_function),
]
_VISITORS: dict[type, Visitor] = {
    **dict.fromkeys((dict, OrderedDict, list, set, deque, CellType), Objects._container),
    **dict.fromkeys((tuple, frozenset, MappingProxyType), Objects._wrapper),
    **dict.fromkeys((Tensor, nn.Parameter), Objects._tensor),
    **dict.fromkeys(NATIVE, Objects._native_function),
    FunctionType: Objects._function,
    MethodType: Objects._method,
}


@cache_while_alive
def _visitor(kind: type) -> Visitor:
    """Return what touches the instances of a class."""
    for base, visitor in _BY_BASE:
        if issubclass(kind, base):
            return visitor
    if kind.__module__ == "torch._ops":  # an operator, whose attributes are only caches
        return lambda objects, item: None
    if kind.__name__ == "cython_function_or_method":
        return Objects._native_function
    if issubclass(kind, nn.Module):
        others = {*kind.__mro__} - {*own_classes(kind), nn.Module}
        is_torchs = any(issubclass(base, nn.Module) for base in others)
        return Objects._torch_layer if is_torchs else Objects._own_layer
    if any(issubclass(base, Iterator) for base in native_classes(kind)):
        return Objects._iterator
    if not is_transparent(kind):
        return Objects._with_hidden_state
    if issubclass(kind, dict | list | set | deque):
        return partial(_instance_and, Objects._container)
    is_native = len(native_classes(kind)) > 1
    return partial(_instance_and, Objects._wrapper) if is_native else Objects._instance


def _instance_and(visitor: Visitor, objects: Objects, item: Any) -> None:
    objects._instance(item)
    visitor(objects, item)
