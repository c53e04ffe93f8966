"""Lets `torch.fx.symbolic_trace` record layers whose code branches on their input's shape."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy, Tracer

from torchnerv._compat.modes import in_dispatch_mode, transforms_active
from torchnerv._compat.modules import hook_tables
from torchnerv.utils.operators import recording

P = ParamSpec("P")
T = TypeVar("T")


def is_plain_eager(input: Any) -> bool:
    """Whether operations on it simply run, with nothing that records or transforms them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or isinstance(input, Proxy):
        return False
    return not (recording() or transforms_active() or in_dispatch_mode())


def leaf_function(function: Callable[P, T]) -> Callable[P, T]:
    """Have `torch.fx` record a call of the function as one node, whichever module calls it."""

    @wraps(function)
    def leaf(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Proxy):
                return value.tracer.create_proxy("call_function", leaf, args, kwargs)
        return function(*args, **kwargs)

    return leaf


def leaf_call(
    layer: nn.Module, kind: type[nn.Module], input: Any, *args: Any, **kwargs: Any
) -> Any:
    """Record a call of the layer as one node, as `torch.fx` does for the layers of `torch.nn`.

    The traced model then holds the layer itself, which goes on following `train()` and `eval()`.

    Args:
        layer: The layer whose `forward` is running.
        kind: The class that defines that `forward`.
        input, args, kwargs: Its arguments.

    Returns:
        The node's proxy, or None if the layer's code must run. That is so outside of a trace, for
        the traced model itself, and where hooks or another `forward` would be applied twice.
    """
    if not isinstance(input, Proxy) or not isinstance(tracer := input.tracer, Tracer):
        return None
    wrapped = type(layer).forward is not kind.forward or "forward" in vars(layer)
    # The hooks of weight normalisation and pruning only compute weights, and may run twice.
    hooks = (hook for table in hook_tables([layer]) for hook in table.values())
    hooked = not all(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks)
    if wrapped or hooked or layer is tracer.root:
        return None
    return tracer.create_proxy("call_module", tracer.path_of_module(layer), (input, *args), kwargs)


@leaf_function
def as_batch(input: Tensor, spatial_axes: int = 2) -> Tensor:
    """Give a convolution's single input `[C, ...]` a batch axis, and return a batch as it is."""
    return input[None] if input.dim() == spatial_axes + 1 else input


@leaf_function
def batched_like(output: Tensor, input: Tensor, spatial_axes: int = 2) -> Tensor:
    """Remove the batch axis from the output if `as_batch` has added one to the input."""
    return output[0] if input.dim() == spatial_axes + 1 else output


@leaf_function
def as_rows(input: Tensor) -> Tensor:
    """Make one batch axis of all axes but the last."""
    return input if input.dim() == 2 else input.reshape(-1, input.shape[-1])


@leaf_function
def shaped_like(rows: Tensor, input: Tensor) -> Tensor:
    """Give the rows the leading axes of which `as_rows` has made one."""
    return rows if input.dim() == 2 else rows.reshape(*input.shape[:-1], rows.shape[-1])
