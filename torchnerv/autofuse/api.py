"""`fuse` and `fusion_report`."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, TypeVar, overload

import torch
from torch import nn

from torchnerv.autofuse.entries import Entry, FirstCall, entry_of, wrapper_of
from torchnerv.autofuse.fusion import Fusion, with_called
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

    The meaning stays that of the code as it is written: its results, gradients, exceptions and side
    effects. A loop that cannot be fused, or would not gain, runs as it is. Nothing is read or
    compiled before it is called.

    Args:
        target: A module, which is changed in place, or a function or a method. Every method of the
            module and of its submodules is reached, with the functions that those call. torch's
            `GRU`, `LSTM` and `RNN` get torchnerv's kernels. Without it, the result is a decorator.
        backend: `"auto"` fuses what pays. `"fused"`, `"cpu"` and `"triton"` fuse every time loop,
            and raise `BackendError` from one that they cannot. `"stepped"` undoes `fuse`.

    Returns:
        The same module, or a function that takes the place of the given one.

    Raises:
        TypeError: The target is a class, is TorchScript, or cannot be called.
        UserError: There is no such backend.

    Warns:
        FusionWarning: Once, if nothing has fused in the first call.

    Example:
        >>> @fuse
        ... def smooth(x):
        ...     level = x[0]
        ...     for frame in x:
        ...         level = 0.9 * level + 0.1 * frame
        ...     return level
        >>> smooth(torch.ones(500, 2))
        tensor([1., 1.])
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
        lambda _: any(own.fused_steps for own in with_called([fusion])),
    )
    return wrapper_of(Entry(staticmethod(function), "__func__", fusion), first_call)


def fusion_report(target: Any) -> str:
    """Say of each loop that has run in a fused model or function whether it fused, or why not.

    Args:
        target: What `fuse` has returned, or a model with such a part.

    Returns:
        A line for each loop as it ran last, which starts with `fused` or `plain` and has its file,
        line and steps. A function with a loop and without usable source has a `plain` line too.
        Each of torch's recurrent layers has one that starts with `layer`.

    Raises:
        UserError: The target is not fused.

    Example:
        >>> print(fusion_report(fuse(nn.Sequential(nn.GRU(3, 8)))))
        no loop has run
        layer  0 (GRU) has torchnerv's kernels
    """
    if isinstance(target, nn.Module):
        model, fusions = target, fusions_in(target)
    else:
        entry = entry_of(getattr(target, "__func__", target))
        model, fusions = None, with_called([entry.fusion]) if entry else []
    if not fusions:
        raise UserError(f"this {type(target).__name__} is not fused: pass what fuse has returned")
    return describe(fusions, model)
