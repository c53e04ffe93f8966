"""Fuses a module by giving it a generated subclass of its class, whose methods are wrappers.

A method is then bound at each call, so a copy or a replica of the module uses its own weights.
"""

import copy
import dis
import inspect
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from torchnerv._compat.calls import capturing_graph
from torchnerv._compat.modules import own_children
from torchnerv.autofuse import layers
from torchnerv.autofuse.callees import converted
from torchnerv.autofuse.entries import Entry, FirstCall, entry_of, wrapper_of
from torchnerv.autofuse.fusion import Fusion, with_called
from torchnerv.autofuse.subclasses import original_class, stand_in
from torchnerv.autofuse.syntax.build import is_users
from torchnerv.autofuse.syntax.exact_types import with_exact_types
from torchnerv.compiler.frontend.trust import words
from torchnerv.nn.recurrent.replace import change_class

_WHOLE_CALLS = words("__call__ forward training_step validation_step test_step predict_step")
"""The methods that run a whole model, and after which it is known whether anything fuses."""

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class FusedClasses:
    """The generated classes of one fused model, which share its `Fusion`.

    Pickles name this class, and store only the backend. So a copy starts with a new `Fusion`.
    """

    def __init__(self, backend: str) -> None:
        self.fusion = Fusion(backend)
        self._classes: dict[tuple[type, bool], type] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedClasses, (self.fusion.backend,)

    def adopt(self, module: nn.Module, is_root: bool = False) -> None:
        """Fuse one module, without its submodules."""
        kind = type_before_parametrizations(module)
        if (fused := self._class_for(original_class(kind), is_root)) is not kind:
            change_class(module, fused)
        if (forward := _own_forward(module)) is not None:
            wrapper = partial(call_converted, self, forward)
            vars(module)["forward"] = update_wrapper(wrapper, forward, updated=())

    def _class_for(self, kind: type, is_root: bool) -> type:
        if (kind, is_root) not in self._classes:
            self._classes[kind, is_root] = self._generate(kind, is_root)
        return self._classes[kind, is_root]

    def _generate(self, kind: type, is_root: bool) -> type:
        if issubclass(kind, torch.jit.ScriptModule | torch.fx.GraphModule):
            return kind  # their code is generated, and has no loops
        first_call = FirstCall(f"this {kind.__name__}", _has_fused) if is_root else None
        members = dict(self._wrappers(kind, first_call))
        bases = []
        if (theirs := layers.torch_class(kind)) and not layers.why_no_kernels(kind):
            bases.append(layers.with_kernels(theirs, self.fusion.backend == "auto"))
            if inspect.getattr_static(kind, "forward") is theirs.forward:
                members.pop("forward", None)
        if not (members or bases or is_root):
            return kind
        members |= {
            "__fused__": self,
            "__is_root__": is_root,
            "__reduce_ex__": _reduce,
            "__prepare_scriptable__": _scriptable,
        }
        if hasattr(kind, "__deepcopy__"):
            members["__deepcopy__"] = _deepcopy
        if later := getattr(kind, "cls_to_become", None):  # of a lazy module
            members["cls_to_become"] = self._class_for(later, is_root)
        return stand_in(kind, members, *bases)

    def _wrappers(self, kind: type, first_call: FirstCall | None) -> Iterator[tuple[str, Any]]:
        """Yield a wrapper for each of the user's methods and properties, with its name."""

        def wrapper(holder: Any, name: str) -> FunctionType:
            entry, is_whole = Entry(holder, name, self.fusion), name in _WHOLE_CALLS
            captured = converted(entry.original, with_exact_types)
            return wrapper_of(entry, first_call if is_whole else None, captured)

        bases = [base for base in kind.__mro__ if base not in nn.Module.__mro__]
        for name in {name for base in bases for name in vars(base)}:
            member = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
            if name.startswith("__") and name != "__call__":
                continue
            if type(member) is FunctionType:
                if _needs_wrapper(member) or (
                    first_call and name == "forward" and not entry_of(member)
                ):
                    yield name, wrapper(kind, name)
            elif type(member) in (staticmethod, classmethod) and _needs_wrapper(member.__func__):
                yield name, type(member)(wrapper(member, "__func__"))
            elif type(member) is property and _needs_wrapper(member.fget) and _calls(member.fget):
                yield name, member.getter(wrapper(member, "fget"))


def _needs_wrapper(function: Any) -> bool:
    """Whether a member of a class is a function of the user's, perhaps within decorators."""
    if type(function) is not FunctionType or entry_of(function):
        return False
    if type(inner := inspect.unwrap(function)) is not FunctionType:
        inner = function
    return is_users(inner) and not function.__code__.co_flags & _SUSPENDS


def _calls(function: Any) -> bool:
    """Whether it calls anything or has a loop. Most properties do neither, and are read often."""
    names = (step.opname for step in dis.get_instructions(function))
    return any(name.startswith("CALL") or "BACKWARD" in name for name in names)


def classes_of(module: nn.Module) -> FusedClasses | None:
    """Return the classes among which a module has its own, or None if it is not fused."""
    return getattr(type(module), "__fused__", None)


def fusions_in(model: nn.Module) -> list[Fusion]:
    """Return the fusions of a model's modules, and of their methods that `fuse` has decorated."""
    found = []
    for module in nn.Module.modules(model):
        if _is_wrapped(forward := vars(module).get("forward")):
            found.append(forward.args[0].fusion)
    for kind in {id(type(module)): type(module) for module in nn.Module.modules(model)}.values():
        if classes := getattr(kind, "__fused__", None):
            found.append(classes.fusion)
        members = (member for base in kind.__mro__ for member in vars(base).values())
        functions = (
            m.__func__ if isinstance(m, staticmethod | classmethod) else m for m in members
        )
        found += (entry.fusion for entry in map(entry_of, functions) if entry)
    return with_called(found)


def has_kernels(module: nn.Module) -> bool:
    """Whether it is one of torch's recurrent layers that `fuse` has given kernels."""
    kind = original_class(type_before_parametrizations(module))
    return bool(classes_of(module) and layers.torch_class(kind) and not layers.why_no_kernels(kind))


def _has_fused(args: tuple[Any, ...]) -> bool:
    if not args or not isinstance(model := args[0], nn.Module):
        return True
    has_loop = any(fusion.fused_steps for fusion in fusions_in(model))
    return has_loop or any(map(has_kernels, nn.Module.modules(model)))


def fuse_module(model: nn.Module, backend: str) -> None:
    """Fuse a model's modules, but for those that are fused with that backend already."""
    if backend == "stepped":
        for module in nn.Module.modules(model):
            _unfuse(module)
        return
    classes = classes_of(model)
    if classes is None or classes.fusion.backend != backend:
        classes = FusedClasses(backend)
    for module in nn.Module.modules(model):
        if (own := classes_of(module)) is None or own.fusion.backend != backend:
            _unfuse(module)
            classes.adopt(module, is_root=module is model)


def _unfuse(module: nn.Module) -> None:
    if classes_of(module):
        change_class(module, original_class(type_before_parametrizations(module)))
    if _is_wrapped(forward := vars(module).get("forward")):
        vars(module)["forward"] = forward.args[1]


def _own_forward(module: nn.Module) -> Any:
    """Return the `forward` that a program has set on this one module, unless it is fused."""
    forward = vars(module).get("forward")
    is_python = inspect.isfunction(forward) or inspect.ismethod(forward) or type(forward) is partial
    return forward if is_python and not _is_wrapped(forward) else None


def _is_wrapped(forward: Any) -> TypeGuard[partial[Any]]:
    return type(forward) is partial and forward.func is call_converted


def call_converted(classes: FusedClasses, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module's own `forward`. Stored pickles call this function by its name.

    It is kept as a `partial`, which follows the module into a deep copy, as a closure would not.
    """
    return (function if capturing_graph() else classes.fusion.callee(function))(*args, **kwargs)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Describe the module to `pickle` and `copy` as its class does, and have the result fused."""
    fused: Any = type_before_parametrizations(module)
    kind: Any = original_class(fused)
    build, args, *state = kind.__reduce_ex__(module, protocol)
    build, *args = (kind if item is fused else item for item in (build, *args))
    return rebuild, (fused.__fused__, fused.__is_root__, build, *args), *state


def rebuild(classes: FusedClasses, is_root: bool, build: Callable[..., Any], *args: Any) -> Any:
    """Return a fused module to unpickle into. Stored pickles call this function by its name."""
    classes.adopt(module := build(*args), is_root)
    return module


def _deepcopy(module: Any, memo: dict[int, Any]) -> Any:
    fused: Any = type_before_parametrizations(module)
    duplicate = original_class(fused).__deepcopy__(module, memo)  # type: ignore[attr-defined]
    if duplicate is not module:
        copy.deepcopy(fused.__fused__, memo).adopt(duplicate, fused.__is_root__)
    return duplicate


def _scriptable(model: nn.Module) -> nn.Module:
    """Return an unfused twin, since TorchScript looks names up in the globals of each method."""
    twins: dict[int, Any] = {
        id(module): object.__new__(type(module)) for module in nn.Module.modules(model)
    }
    for module in nn.Module.modules(model):
        children = {name: twins.get(id(child)) for name, child in own_children(module).items()}
        vars(twin := twins[id(module)]).update(vars(module), _modules=children)
        _unfuse(twin)
    twin = twins[id(model)]
    return twin.__prepare_scriptable__() if hasattr(twin, "__prepare_scriptable__") else twin
