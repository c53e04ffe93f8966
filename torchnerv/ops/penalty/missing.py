"""Stops the backward pass of a layer whose penalty nothing has collected.

The forward pass is right without the penalty, so it is only training that is refused. Adding the
penalty's gradient here would be wrong, since the factor on the loss is not known.
"""

from typing import Any

import torch
from torch import Tensor

from torchnerv.errors import UserError
from torchnerv.utils.operators import LIBRARY, define, exporting_onnx

_CURE = (
    "Run the model within `with collect_penalties(model) as penalties`, and add "
    "`penalties.total()` to the loss. To train without the penalty set dot=0, and for gradients "
    "that train nothing call .eval()"
)
_CURE_FOR_GRAPHS = (
    "To train an exported or traced graph, make it from a module whose `forward` runs the layer "
    "within `collect_penalties` and returns the total. With torch.fx, trace a model that contains "
    "the layer"
)


def is_stored_graph() -> bool:
    """Whether the operations are being recorded into a graph that will run without the modules."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def _refuse(gradient: Tensor, dot: float, in_graph: bool) -> Tensor:
    cure = _CURE_FOR_GRAPHS if in_graph else _CURE
    raise UserError(f"a Conv2d with dot={dot} would be trained without its penalty. {cure}")


def _copy(tensor: Tensor, dot: float, in_graph: bool) -> Tensor:
    return tensor.clone()


# As operators, both halves stay in a compiled or exported graph, and raise only when that runs.
_forward = define("without_dot_penalty", _copy, _copy)
_backward = define("without_dot_penalty_backward", _refuse, _copy)


class _Eager(torch.autograd.Function):
    """The operator in the form that `torch.func` takes."""

    generate_vmap_rule = True
    forward = staticmethod(_copy)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.options = inputs[1:]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _backward(gradient, *ctx.options), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return tangent.clone()


torch.library.register_autograd(
    _forward, _Eager.backward, setup_context=_Eager.setup_context, lib=LIBRARY
)


def untrainable(tensor: Tensor, dot: float, in_graph: bool = False) -> Tensor:
    """Return the tensor's values, through which a backward pass raises a `UserError`.

    Args:
        tensor: A layer's weight or output.
        dot: The factor of its penalty, for the message.
        in_graph: Whether it runs in a graph that has no layer whose penalty could be collected.
    """
    if is_stored_graph():
        return tensor if exporting_onnx() else _forward(tensor, dot, True)
    if not torch.is_grad_enabled():
        return tensor
    return (_forward if torch.compiler.is_compiling() else _Eager.apply)(tensor, dot, in_graph)
