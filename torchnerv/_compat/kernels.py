"""Finds the Python functions that `torch.library.impl` has registered for an operator.

The dispatcher does not hand them out. So each is called, and stopped before its first line.
"""

import gc
import inspect
import sys
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

_KEYS = {"cpu": "CPU", "cuda": "CUDA"}
_BEFORE_THOSE = {"BackendSelect", "ADInplaceOrView", "Conjugate", "Negative"}
_BEFORE_THOSE |= {f"Autocast{key}" for key in _KEYS.values()}
_CUSTOM_OP_FILE = inspect.getfile(torch.library.CustomOpDef)


class Registered(NamedTuple):
    """What runs for an operator on one type of device.

    Attributes:
        schema: Without the operator's name.
        kernels: The function for each dispatch key.
        setup_context, backward: What `register_autograd` was given, if it has been used.
    """

    name: str
    schema: str
    kernels: dict[str, FunctionType]
    setup_context: Any = None
    backward: Any = None


class _Entered(BaseException):
    pass


def only_overload(operator: Any) -> OpOverload | None:
    """Return the one operator that an object of `torch.ops` or of `custom_op` stands for."""
    if type(operator) is OpOverloadPacket:
        names = operator.overloads()
        return getattr(operator, names[0]) if len(names) == 1 else None
    return operator if type(operator) is OpOverload else operator._opoverload


def registrations(op: OpOverload) -> str:
    """Return a text that says where each of an operator's kernels was registered."""
    return str(torch._C._dispatch_dump(op._name))


def has_kernels_by_impl(op: OpOverload) -> bool:
    """Whether Python has registered a kernel for it in another way than by `custom_op`."""
    lines = [line for line in registrations(op).splitlines() if " :: " in line]
    return any(".py:" in line and _CUSTOM_OP_FILE not in line for line in lines)


def registered(op: OpOverload, device: str, args: Any, kwargs: dict[str, Any]) -> Registered | None:
    """Return all that a call with these arguments runs, unless some of it is no plain function."""
    if not (key := _KEYS.get(device)) or op._schema.is_mutable:
        return None
    lines = torch._C._dispatch_dump_table(op._name).splitlines()
    table = dict(line.split(": ", 1) for line in lines if not line.endswith("[backend fallback]"))
    if key not in table or not _BEFORE_THOSE.isdisjoint(table):
        return None
    schema = str(op._schema)
    found = Registered(op._opname, schema[schema.index("(") :], {})
    for own in filter(table.__contains__, (key, f"Autograd{key}")):
        if ".py:" not in table[own] or not (frame := _first_frame(op, own, args, kwargs)):
            return None
        if frame.f_globals is vars(torch._library.autograd):
            backward = inspect.unwrap(frame.f_locals["Generated"].backward)
            if not (info := inspect.getclosurevars(backward).nonlocals.get("info")):
                return None
            found = found._replace(setup_context=info._setup_context_fn, backward=info._backward_fn)
            if not found.backward:
                return None
        elif function := _function_of(frame, args, kwargs):
            found.kernels[own] = function
        else:
            return None
    return found


def _first_frame(op: OpOverload, key: str, args: Any, kwargs: dict[str, Any]) -> FrameType | None:
    def stop(frame: FrameType, event: str, argument: Any) -> None:
        raise _Entered(frame)

    kernel, tracer = torch.library.get_kernel(op, key), sys.gettrace()
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    try:
        sys.settrace(stop)
        kernel.call_boxed(keys, *args, **kwargs)
    except _Entered as entered:
        return entered.args[0]
    except RuntimeError:  # the arguments do not fit, as the real call will say
        pass
    finally:
        sys.settrace(tracer)
    return None


def _function_of(frame: FrameType, args: Any, kwargs: dict[str, Any]) -> FunctionType | None:
    """Return the function that has begun, unless it got more than the call's own arguments.

    A bound method or a `partial` would have given it more.
    """
    candidates = (own for own in gc.get_referents(frame) if type(own) is FunctionType)
    if not (function := next((own for own in candidates if own.__code__ is frame.f_code), None)):
        return None
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    is_same = all(_same(frame.f_locals[name], value) for name, value in bound.arguments.items())
    return function if is_same else None


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return a is b or (not isinstance(a, Tensor) and not isinstance(b, Tensor) and (a == b) is True)
