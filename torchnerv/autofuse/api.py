"""`fuse` and `fusion_report`."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, TypeVar, overload

import torch
from torch import nn

from torchnerv.autofuse.entries import Entry, FirstCall, entry_of, wrapper_of
from torchnerv.autofuse.fusion import Fusion
from torchnerv.autofuse.instances import fuse_module, fusions_in
from torchnerv.autofuse.report import describe
from torchnerv.errors import UserError
from torchnerv.loops.scan import check_backend

Target = TypeVar("Target")

_AS_DECORATOR: Any = object()


@overload
def fuse(target: Target, backend: str = ...) -> Target: ...
@overload
def fuse(*, backend: str = ...) -> Callable[[Target], Target]: ...


def fuse(target: Any = _AS_DECORATOR, backend: str = "auto") -> Any:
    """Make the time loops of a model or a function fast, without a change to its code.

    Args:
        target: A module, a function or a method.
        backend: As for `scan`.
    """
    check_backend(backend)
    if target is _AS_DECORATOR:
        return partial(fuse, backend=backend)
    if isinstance(target, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise TypeError("TorchScript has no Python to fuse: use fuse in the place of jit.script")
    if isinstance(target, nn.Module):
        fuse_module(target, backend)
        return target
    if isinstance(target, staticmethod | classmethod):
        return type(target)(fuse(target.__func__, backend))
    if isinstance(target, MethodType):
        return MethodType(fuse(target.__func__, backend), target.__self__)
    if isinstance(target, type):
        raise TypeError(f"fuse takes an instance, not a class: use fuse({target.__name__}(...))")
    if not callable(target):
        hint = f": use fuse(backend={target!r})" if isinstance(target, str) else ""
        raise TypeError(
            f"fuse takes a module, a function or a method, got {type(target).__name__}{hint}"
        )
    return _fuse_function(target, backend)


def _fuse_function(function: Any, backend: str) -> Any:
    if entry := entry_of(function):
        if entry.fusion.backend == backend:
            return function
        function = entry.original
    if backend == "stepped":
        return function
    fusion = Fusion(backend)
    first_call = FirstCall(
        getattr(function, "__qualname__", type(function).__name__),
        lambda _: fusion.fused_steps > 0,
    )
    return wrapper_of(Entry(staticmethod(function), "__func__", fusion), first_call)


def fusion_report(target: Any) -> str:
    """Say of each loop that has run in a fused model or function whether it fused, or why not."""
    if isinstance(target, nn.Module):
        model, fusions = target, fusions_in(target)
    else:
        entry = entry_of(getattr(target, "__func__", target))
        model, fusions = None, [entry.fusion] if entry else []
    if not fusions:
        raise UserError(f"this {type(target).__name__} is not fused: pass what fuse has returned")
    return describe(fusions, model)
