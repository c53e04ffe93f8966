"""Registration of `torch.ops.torchnerv.*`, and the modes in which such operators cannot run."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.dynamo import tracing_step
from torchnerv._compat.modes import constant_when_compiled

LIBRARY = torch.library.Library("torchnerv", "DEF")


def define(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    tags: Sequence[torch.Tag] = (),
) -> Any:
    """Register an operator with the signature of `function`, and return it.

    `torch.library.custom_op` would import the compiler at the first call, which takes seconds,
    and adds to every call about as much time as a streaming step needs.
    """
    schema = torch.library.infer_schema(function, mutates_args=())
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.torchnerv, name).default
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    return operator


def recomputed_gradients(
    function: Callable[..., Sequence[Tensor]],
    tensors: Sequence[Any],
    needs: Sequence[bool],
    cotangents: Sequence[Tensor],
) -> list[Tensor | None]:
    """The needed gradients of `function(*tensors)`. With grad mode on, they are differentiable."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        # Fresh nodes, or a path from the weights through an earlier state would count twice.
        wanted = {i: t.view_as(t) for i, t in enumerate(tensors) if needs[i]}
        results = function(*(wanted.get(i, t) for i, t in enumerate(tensors)))
    live = [(y, d) for y, d in zip(results, cotangents, strict=True) if y.requires_grad]
    found = iter(
        torch.autograd.grad(
            [y for y, _ in live],
            list(wanted.values()),
            [d for _, d in live],
            create_graph=create_graph,
            materialize_grads=True,
        )
    )
    return [next(found) if i in wanted else None for i in range(len(needs))]


def autocasting(device: torch.device) -> bool:
    """Whether autocast is on for a device. torch raises if asked about the meta device."""
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def product_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a product with this tensor runs, under autocast or without."""
    lowered = tensor.dtype != torch.float64 and autocasting(tensor.device)
    return torch.get_autocast_dtype(tensor.device.type) if lowered else tensor.dtype


class _Recording(threading.local):
    recorder: Any = None


RECORDING = _Recording()
"""Holds the recorder of the step that `scan` is recording on this thread."""


def recording() -> bool:
    """Whether `scan` is recording a step, which should then keep to plain torch operations."""
    if torch.compiler.is_dynamo_compiling():
        return tracing_step()
    return RECORDING.recorder is not None


@constant_when_compiled  # Dynamo would say no, also within the body of an exported loop
def exporting_onnx() -> bool:
    tracing = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return tracing and torch.onnx.is_in_onnx_export()


_PLAIN = ContextVar("plain_operations", default=False)


@contextmanager
def plain_operations() -> Iterator[None]:
    """Within it, layers use torch's own operations in place of our operators.

    So an exporter can follow them.
    """
    token = _PLAIN.set(True)
    try:
        yield
    finally:
        _PLAIN.reset(token)


@constant_when_compiled  # Dynamo cannot read a ContextVar
def wants_plain_operations() -> bool:
    """Whether this runs within `plain_operations`."""
    return _PLAIN.get()
