"""Reaches the loops within a custom `autograd.Function` or an operator of `torch.library`.

torch calls their `forward` and `backward` itself, from what is registered. So each that has a loop
gets a twin, which is registered with the same functions and converts them as it calls them.
"""

import dis
import gc
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial, wraps
from itertools import count
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from torchnerv._compat.calls import CustomOp, custom_op_of
from torchnerv._compat.kernels import (
    Registered,
    has_kernels_by_impl,
    only_overload,
    registered,
    registrations,
)
from torchnerv._compat.modes import in_dispatch_mode, transforms_active
from torchnerv.compiler.frontend.recording.events import tensors_in
from torchnerv.compiler.frontend.trust import Origin, origin_of
from torchnerv.utils.operators import LIBRARY, recording

Hook = Callable[[Any], Any]
"""Returns the converted form of a callee."""

_HOOK = ContextVar[Hook]("hook")  # that of the twin's call which is running
_NUMBERS = count()
_TWINS: dict[tuple[Any, str], tuple[Any, str]] = {}
"""For an operator and a type of device, its twin or None, and the `registrations` it copies."""

_seems_implemented = lru_cache(maxsize=256)(has_kernels_by_impl)


def converted_apply(apply: Any, hook: Hook) -> Any:
    """Return what does the same as a Function's `apply`, with its loops in converted code."""
    kind: Any = apply.__self__
    twin = None if _must_stay() else _function_twin(kind, kind.forward, kind.backward)
    return partial(_call, vars(Function)["apply"].__get__(None, twin), hook) if twin else apply


def converted_operator(operator: Any, hook: Hook) -> Any:
    """Return the like for an operator of `torch.ops` or of `torch.library.custom_op`."""
    if (op := only_overload(operator)) is None or op.namespace == "aten" or _must_stay():
        return operator
    if _seems_implemented(op):
        return partial(_call_implemented, op, hook)
    twin = (parts := custom_op_of(operator)) and _operator_twin(parts)
    return partial(_call, twin, hook) if twin and not has_kernels_by_impl(op) else operator


def _must_stay() -> bool:
    """Whether something is watching that knows the original, or has rules that are made for it."""
    return recording() or transforms_active() or in_dispatch_mode()


def _call(twin: Any, hook: Hook, /, *args: Any, **kwargs: Any) -> Any:
    token = _HOOK.set(hook)
    try:
        return twin(*args, **kwargs)
    finally:
        _HOOK.reset(token)


def _call_implemented(op: Any, hook: Hook, /, *args: Any, **kwargs: Any) -> Any:
    """Call an operator whose kernels come from `torch.library.impl`, or else its twin."""
    devices = {*map(_plain_device, tensors_in((*args, *kwargs.values())))}
    if len(devices) != 1 or not (device := devices.pop()):
        return op(*args, **kwargs)
    if (key := (op, device)) not in _TWINS:
        parts = registered(op, device, args, kwargs)
        _TWINS[key] = parts and _implemented_twin(parts), registrations(op)
    twin, copied = _TWINS[key]
    if twin is None or copied != registrations(op):
        return op(*args, **kwargs)
    return _call(twin, hook, *args, **kwargs)


def _plain_device(x: Tensor) -> str | None:
    """Return the type of a tensor's device, unless the tensor has kernels of its own kind."""
    is_dense = x.layout == torch.strided and not (x.is_nested or x.is_quantized)
    return x.device.type if is_dense and type(x) in (Tensor, nn.Parameter) else None


def _as_forward(function: Any) -> Any:
    return wraps(function)(lambda *args, **kwargs: _HOOK.get()(function)(*args, **kwargs))


def _keeping_hook(function: Any) -> Any:
    """Wrap the function that gets the context first, so that the backward pass finds the hook."""

    def first(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        ctx.torchnerv_hook = _HOOK.get()
        return function and function(ctx, *args, **kwargs)

    return first


def _as_backward(function: Any) -> Any:
    return lambda ctx, *grads: ctx.torchnerv_hook(function)(ctx, *grads)


@lru_cache(maxsize=256)
def _function_twin(kind: Any, *_methods: Any) -> type | None:
    """Return a Function's twin. The methods are in the key, since a program may replace them."""
    if not _has_loop(kind):
        return None
    members = {"forward": _as_forward(kind.forward)}
    if kind.setup_context is Function.setup_context:
        members["forward"] = _keeping_hook(members["forward"])
    else:
        members["setup_context"] = _keeping_hook(kind.setup_context)
    for name in ("backward", "vjp"):
        if getattr(kind, name) is not getattr(Function, name):
            members[name] = _as_backward(getattr(kind, name))
    methods = {name: staticmethod(function) for name, function in members.items()}
    return type(kind)(kind.__name__, (kind,), methods | {"__module__": kind.__module__})


@lru_cache(maxsize=256)
def _operator_twin(parts: CustomOp) -> Any:
    if not _has_loop(parts):
        return None
    name = f"torchnerv::{parts.name}_fused_{next(_NUMBERS)}"
    (device, kernel), *others = parts.kernels
    twin = torch.library.custom_op(
        name, mutates_args=parts.mutated, device_types=device, schema=parts.schema
    )(_as_forward(kernel))
    for device, kernel in others:
        twin.register_kernel(device, _as_forward(kernel))
    if parts.backward:
        setup_context = _keeping_hook(parts.setup_context)
        twin.register_autograd(_as_backward(parts.backward), setup_context=setup_context)
    return twin


def _implemented_twin(parts: Registered) -> Any:
    if not any(map(_has_loop, (*parts.kernels.values(), parts.backward))):
        return None
    name = LIBRARY.define(f"{parts.name}_fused_{next(_NUMBERS)}{parts.schema}")
    for key, kernel in parts.kernels.items():
        LIBRARY.impl(name, _as_forward(kernel), key)
    twin = getattr(torch.ops.torchnerv, name).default
    if parts.backward:
        backward, setup_context = _as_backward(parts.backward), _keeping_hook(parts.setup_context)
        torch.library.register_autograd(twin, backward, setup_context=setup_context, lib=LIBRARY)
    return twin


def _has_loop(root: Any) -> bool:
    """Whether the user's code has a loop in a callable, or in those that it names."""
    seen, pending = {}, [root]
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        if type(item) is not FunctionType:
            pending += _functions_of(item)
            continue
        pending.append(vars(item).get("__wrapped__"))
        if origin_of(item.__globals__.get("__name__")) is Origin.USER:
            codes = [*_with_definitions(item.__code__)]
            steps = (step for code in codes for step in dis.get_instructions(code))
            if any("BACKWARD" in step.opname for step in steps):
                return True
            pending += _named_by(item, {name for code in codes for name in code.co_names})
    return False


def _functions_of(item: Any) -> list[Any]:
    if type(item) is MethodType:
        return [item.__func__, item.__self__]
    if isinstance(item, type) and issubclass(item, Function):
        bases = (base for base in item.__mro__ if base not in Function.__mro__)
        return [member for base in bases for member in vars(base).values()]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if parts := item if type(item) is CustomOp else custom_op_of(item):
        return [parts.backward, *(kernel for _, kernel in parts.kernels)]
    return []


def _with_definitions(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code and that of the functions within it, but for its comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and not constant.co_name.startswith("<"):
            yield from _with_definitions(constant)


def _named_by(function: FunctionType, names: set[str]) -> list[Any]:
    """Return a function's free variables, its globals of these names, and those of its modules."""
    found = [function.__globals__.get(name) for name in names]
    found += [vars(own).get(name) for own in found if type(own) is ModuleType for name in names]
    return found + gc.get_referents(*function.__closure__ or ())
