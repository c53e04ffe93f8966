"""Finds the Python function behind whatever converted code calls, and has it converted.

Nothing here changes a callee. What holds a function is built anew around the converted one.
"""

from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.autograd import Function
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from torchnerv._compat.calls import OPERATORS, is_compiled, only_calls_forward
from torchnerv.autofuse.entries import WRAPPERS_GLOBALS
from torchnerv.autofuse.operators import converted_apply, converted_operator
from torchnerv.autofuse.subclasses import unfused_super, unfused_type
from torchnerv.compiler.frontend.trust import Origin, is_trusted, origin_of
from torchnerv.utils.operators import recording

Convert = Callable[[FunctionType], FunctionType]

_APPLY = getattr(Function.apply, "__func__", None)  # it is compiled from torch 2.14 on
_FUNCTION_CLASS = type(Function)
_LAYERS = (
    kind for kind in vars(nn).values() if isinstance(kind, type) and issubclass(kind, Module)
)
_FORWARDS = {
    id(own): own for own in (kind.forward for kind in _LAYERS) if is_trusted(own.__module__)
}
"""Those of torch's layers, which need no further look."""


def converted(callee: Any, convert: Convert) -> Any:
    """Return what does the same as `callee` when it is called, with converted code.

    This runs at nearly every call of a fused model, so the commonest kinds come first.

    Args:
        callee: Anything that is about to be called.
        convert: Converts one plain function, and returns it as it is if it is not the user's.
    """
    if isinstance(callee, Module) and only_calls_forward(callee):
        callee = callee.forward  # which saves more time than the rest of this costs
    if (kind := type(callee)) is MethodType:
        if id(own := callee.__func__) in _FORWARDS:
            return callee
        if own is _APPLY:
            return converted_apply(callee, partial(converted, convert=convert))
        function = _function(own, convert) if type(own) is FunctionType else own
        return callee if function is own else MethodType(function, callee.__self__)
    if kind is BuiltinFunctionType:
        if type(callee.__self__) is _FUNCTION_CLASS and callee.__name__ == "apply":
            return converted_apply(callee, partial(converted, convert=convert))
        return callee
    if kind is FunctionType:
        return _function(callee, convert)
    if kind is type:
        return unfused_type if callee is type else unfused_super if callee is super else callee
    if kind is partial:
        function = converted(callee.func, convert)
        is_same = function is callee.func
        return callee if is_same else partial(function, *callee.args, **callee.keywords)
    if kind in OPERATORS:
        return converted_operator(callee, partial(converted, convert=convert))
    return _by_its_class(callee, convert) if type(kind.__call__) is FunctionType else callee


def _function(function: FunctionType, convert: Convert) -> Any:
    if function.__globals__ is WRAPPERS_GLOBALS and (entry := function.__dict__.get("__fused__")):
        holder, name, fusion = entry
        # Another call of `fuse` keeps its loops and its backend, unless it is part of this step.
        caller: Any = getattr(convert, "__self__", None)
        if fusion is not caller and not recording():
            if type(caller) is type(fusion):
                caller.called.add(fusion)
            return function
        if type(function := getattr(holder, name)) is not FunctionType:
            return converted(function, convert)
    if (result := convert(function)) is not function or not function.__closure__:
        return result
    return _rewrapped(function, convert)


def _by_its_class(callee: Any, convert: Convert) -> Any:
    """Convert the `__call__` of an object."""
    owner = next((own for own in type(callee).__mro__ if "__call__" in vars(own)), None)
    if owner is None or type(call := vars(owner)["__call__"]) is not FunctionType:
        return callee
    function = converted(call, convert)
    return callee if function is call else MethodType(function, callee)


def _rewrapped(wrapper: FunctionType, convert: Convert) -> Any:
    """Rebuild the result of a decorator such as `torch.no_grad()` around the converted function.

    A decorator of the user's needs none of this, since it is converted, and so converts its callee.
    """
    if (inner := vars(wrapper).get("__wrapped__")) is None or is_compiled(wrapper):
        return wrapper
    if origin_of(wrapper.__globals__.get("__name__")) is Origin.USER:
        return wrapper
    if wrapper is checkpoint:
        return partial(_checkpoint, convert)
    if (function := converted(inner, convert)) is inner:
        return wrapper
    cells = [CellType(function) if _holds(c, inner) else c for c in wrapper.__closure__ or ()]
    rebuilt = FunctionType(
        wrapper.__code__, wrapper.__globals__, wrapper.__name__, wrapper.__defaults__, (*cells,)
    )
    rebuilt.__kwdefaults__ = wrapper.__kwdefaults__
    return rebuilt


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # it is empty
        return False


def _checkpoint(convert: Convert, /, function: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(converted(function, convert), *args, **kwargs)
