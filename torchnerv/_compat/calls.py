"""The insides of a call: of a module, of a custom operator, and under a compiler or tracer."""

import inspect
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._C import _is_tracing
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch.compiler import is_dynamo_compiling
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn.modules import module as _module

_CALL, _CALL_IMPL = nn.Module.__call__, nn.Module._call_impl

OPERATORS = CustomOpDef, OpOverload, OpOverloadPacket
"""The classes of what `torch.library.custom_op` returns, and of what `torch.ops` holds."""


def capturing_graph() -> bool:
    """Whether `torch.compile`, an export, `torch.jit.trace` or `torch.fx` is reading the code.

    That includes the parts of a compiled function that Dynamo has left to Python, since it takes
    up again whatever those call.
    """
    return bool(
        is_dynamo_compiling()
        or torch.compiler._is_compiling_flag
        or _is_tracing()
        or is_fx_symbolic_tracing()
        or get_eval_frame_callback()
    )


def only_calls_forward(module: nn.Module) -> bool:
    """Whether calling the module is calling its `forward`, with no hook and no compiler."""
    kind, own = type(module), module.__dict__
    return not (
        kind.__call__ is not _CALL
        or kind._call_impl is not _CALL_IMPL
        or "_compiled_call_impl" in own
        or own.get("_forward_hooks", True)
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def is_compiled(function: Any) -> bool:
    """Whether `torch.compile` has made this function."""
    marks = vars(function)
    return "_torchdynamo_orig_callable" in marks and "_torchdynamo_disable" not in marks


class CustomOp(NamedTuple):
    """All that is registered for an operator of `torch.library.custom_op`.

    Attributes:
        mutated: The names of the arguments that it writes to.
        kernels: Each type of device, or None for all, with the user's function for it.
    """

    name: str
    schema: str
    mutated: tuple[str, ...]
    kernels: tuple[tuple[str | None, Any], ...]
    setup_context: Any
    backward: Any


def custom_op_of(operator: Any) -> CustomOp | None:
    """Return the parts of such an operator, unless it is none or has more than these."""
    if type(operator) is OpOverloadPacket and len(operator.overloads()) == 1:
        operator = OPDEFS.get(operator._qualified_op_name)
    elif type(operator) is OpOverload:
        operator = OPDEFS.get(operator._name)
    if type(operator) is not CustomOpDef or operator._disabled_kernel or not operator._backend_fns:
        return None
    if any(value for name, value in vars(operator).items() if name.startswith("_autocast")):
        return None
    kernels = (*operator._backend_fns.items(),)
    return _parts(operator, kernels, operator._setup_context_fn, operator._backward_fn)


@lru_cache(maxsize=256)
def _parts(operator: CustomOpDef, kernels: tuple[Any, ...], *autograd: Any) -> CustomOp:
    arguments = operator._opoverload._schema.arguments
    mutated = (own.name for own in arguments if own.alias_info and own.alias_info.is_write)
    functions = (
        (device, inspect.getclosurevars(inspect.unwrap(kernel)).nonlocals["fn"])
        for device, kernel in kernels
    )
    return CustomOp(operator._name, operator._schema, (*mutated,), (*functions,), *autograd)
