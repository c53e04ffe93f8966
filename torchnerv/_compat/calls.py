"""Who is calling: torch's compilers and tracers, and the insides of a module's call."""

from typing import Any

import torch
from torch import nn
from torch._C import _is_tracing
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling
from torch.fx import _symbolic_trace
from torch.nn.modules import module as _module

_MODULE_CALL = nn.Module.__call__


def capturing_graph() -> bool:
    """Whether `torch.compile`, an export, `torch.jit.trace` or `torch.fx` is reading the code.

    That includes the parts of a compiled function that Dynamo has left to Python, since it takes
    up again whatever those call.
    """
    return bool(
        is_dynamo_compiling()
        or torch.compiler._is_compiling_flag
        or _is_tracing()
        or _symbolic_trace._is_fx_tracing_flag
        or get_eval_frame_callback()
    )


def only_calls_forward(module: nn.Module) -> bool:
    """Whether calling the module is calling its `forward`, with no hook and no compiler."""
    return type(module).__call__ is _MODULE_CALL and not (
        module._compiled_call_impl
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def is_compiled(function: Any) -> bool:
    """Whether `torch.compile` has made this function."""
    marks = vars(function)
    return "_torchdynamo_orig_callable" in marks and "_torchdynamo_disable" not in marks
