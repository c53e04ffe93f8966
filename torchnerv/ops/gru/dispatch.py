"""Which backend serves a call, and why."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchnerv.errors import BackendError
from torchnerv.ops.gru import onnx, operator, reference, single_step
from torchnerv.ops.gru.call import Call
from torchnerv.ops.gru.stack import run_stack
from torchnerv.ops.library import exporting_onnx, transforms_active

BACKENDS = ("auto", "reference", "cpu", "cudnn", "triton")

_RUN: dict[str, Callable[[Call], tuple[Tensor, Tensor]]] = {
    "reference": lambda call: run_stack(reference.layer, call),
    "cpu": lambda call: run_stack(operator.layer, call),
    "stream": single_step.stream,
    "cell": single_step.cell,
}
_SHORTCUTS = {
    "stream": "one step of a few rows without gradients is quickest in the streaming CPU kernel",
    "cell": "one step is quickest in torch's own cell",
}
_KERNEL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def _objection(backend: str, call: Call) -> str | None:
    """Why a backend cannot serve the call, or None if it can."""
    if backend == "reference":
        return None
    if backend != "cpu":
        return "this version has no GPU kernels"
    if not call.hx.is_cpu:
        return f"the tensors are on {call.hx.device}"
    if call.hx.dtype not in _KERNEL_DTYPES:
        return f"it does not compute in {call.hx.dtype}"
    if transforms_active():
        return "torch.func and forward-mode gradients need plain torch operations"
    return None


def choose(backend: str, call: Call) -> tuple[str, str]:
    """The backend that will run and the reason. A named one that cannot is an error."""
    if backend == "auto":
        if not transforms_active() and (shortcut := single_step.choose(call)):
            return shortcut, _SHORTCUTS[shortcut]
        objection = _objection("cpu", call)
        if objection is None:
            return "cpu", "the fused kernel is the fastest on the CPU"
        return "reference", f"not cpu, because {objection}"
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")
    if (objection := _objection(backend, call)) is not None:
        raise BackendError(
            f'backend="{backend}" cannot serve this call: {objection}. Use backend="auto".'
        )
    return backend, "asked for by name"


def explain(backend: str, call: Call) -> str:
    return ": ".join(choose(backend, call))


def gru(backend: str, call: Call) -> tuple[Tensor, Tensor]:
    """The outputs `[T, B, directions * H]` and the last states, shaped like `call.hx`."""
    if exporting_onnx():
        return run_stack(onnx.layer, call)
    chosen, _ = choose(backend, call)
    return _RUN[chosen](call)
