"""Registration of `torch.ops.torchnerv.*`, and the modes in which such operators cannot run."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

LIBRARY = torch.library.Library("torchnerv", "DEF")


def define(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an operator with the signature of `function`, and return it.

    `torch.library.custom_op` would import the compiler at the first call, which takes seconds,
    and adds to every call about as much time as a streaming step needs.
    """
    schema = torch.library.infer_schema(function, mutates_args=())
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.torchnerv, name).default
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    return operator


def transforms_active() -> bool:
    """Whether `torch.func` or forward-mode AD is on. A custom gradient would be lost under them."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def exporting_onnx() -> bool:
    tracing = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return tracing and torch.onnx.is_in_onnx_export()
