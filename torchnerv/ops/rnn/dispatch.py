"""Which backend serves a call, and why."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchnerv._compat.modes import counting_flops, transforms_active
from torchnerv.compiler.backends.triton import chip
from torchnerv.errors import BackendError
from torchnerv.ops.rnn import builtin, onnx, operator, per_sample, reference, stepped, stream
from torchnerv.ops.rnn.call import Call
from torchnerv.ops.rnn.cudnn import gradients, support
from torchnerv.ops.rnn.cudnn import run as cudnn
from torchnerv.ops.rnn.stack import Layer, run_stack
from torchnerv.utils.operators import exporting_onnx, product_dtype, recording
from torchnerv.utils.transfer import capturing, traced

BACKENDS = ("auto", "reference", "cpu", "cudnn", "triton", "stepped")

# What "auto" tries. cuDNN comes first until a measurement says otherwise.
_FASTEST_FIRST = {"cpu": ("cpu",)}
_ON_ACCELERATORS = ("cudnn", "torch", "triton", "stepped")

STEPS_WORTH_A_WAIT = 16
"""From so many steps on, counted over layers and directions, a wait for the device costs less than
the stepped loop's launches."""

_KERNEL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def require_backend(backend: str) -> None:
    """Refuse a name that is not one of `BACKENDS`."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")


def _in_full_precision(layer: Layer, call: Call) -> tuple[Tensor, Tensor]:
    dtype = call.hx.dtype
    if dtype.itemsize >= 4:
        return run_stack(layer, call)
    output, h_n = run_stack(layer, call.to(torch.float32))
    return output.to(dtype), h_n.to(dtype)


def _stepped(call: Call) -> tuple[Tensor, Tensor]:
    dtype = product_dtype(call.hx)
    if traced():
        layer = partial(operator.layer, backend=operator.STEPPED_IN.get(dtype, "stepped"))
    else:
        layer = partial(stepped.layer, products=dtype if dtype in operator.STEPPED_IN else None)
    return _in_full_precision(layer, call)


def _cudnn_dtype(call: Call) -> torch.dtype:
    dtype = product_dtype(call.hx)
    return call.hx.dtype if support.objection(call.hx.device, dtype) else dtype


def _cudnn(call: Call) -> tuple[Tensor, Tensor]:
    call = call.to(_cudnn_dtype(call))
    if traced():
        return run_stack(partial(operator.layer, backend="cudnn"), call)
    return gradients.differentiable(call)


def _in_triton(call: Call, checks: bool = False) -> tuple[Tensor, Tensor]:
    layer = partial(operator.layer, backend="triton", checks=checks)
    return run_stack(layer, call.to(product_dtype(call.hx)))


_RUN: dict[str, Callable[[Call], tuple[Tensor, Tensor]]] = {
    "reference": partial(run_stack, reference.layer),
    "cpu": partial(_in_full_precision, partial(operator.layer, backend="cpu")),
    "stepped": _stepped,
    "cudnn": _cudnn,
    "triton": _in_triton,
    "torch": builtin.run,
}


def _objection(backend: str, call: Call) -> str | None:
    """Why a backend cannot serve the call, or None if it can."""
    if backend == "reference":
        return None
    if transforms_active():
        return "torch.func and forward-mode gradients need plain torch operations"
    if call.per_sample:
        return "per-sample gradients need plain torch operations"
    if call.hx.dtype not in _KERNEL_DTYPES:
        return f"it does not compute in {call.hx.dtype}"
    if backend == "cpu" and not call.hx.is_cpu:
        return f"the tensors are on {call.hx.device}"
    if backend == "triton":
        return chip.unsupported_reason(call.hx.device)
    if backend == "cudnn":
        if call.resets is not None and not traced() and capturing(call.hx.device):
            return "the host plans for resets, and a CUDA graph cannot capture that"
        if not call.reset_after:
            return "cuDNN has no reset_after=False"
        return support.objection(call.hx.device, call.hx.dtype)
    return None


def _drawback(backend: str, call: Call) -> str | None:
    """Why "auto" passes over a backend that could serve the call, or None if it does not."""
    if backend != "cudnn":
        return None
    if call.resets is not None:
        if traced():
            return "a traced call cannot plan for its resets on the host"
        if len(call.input) * len(call.weights) < STEPS_WORTH_A_WAIT and not cudnn.masks_known(call):
            return "the masks are only on the device, and so few steps cost less than a wait"
    return support.objection(call.hx.device, product_dtype(call.hx))


def _for_one_step(call: Call) -> tuple[str, str] | None:
    """Return a way around the backends, for a call that is too short to repay their set-up."""
    # A traced graph must take other lengths later.
    if traced() or not builtin.is_one_step(call) or not call.hx.is_floating_point():
        return None
    full, in_torch = call.hx.itemsize >= 4, builtin.can_run(call)
    if call.hx.is_cpu and full and (stream.is_short(call) or torch.is_autocast_enabled("cpu")):
        return None
    if in_torch and call.weights[0].w_hr is None:
        return "torch", "one step is quickest in torch's own cell"
    if full and (call.hx.is_cpu or not call.reset_after):
        return None
    # A backend that converts the weights would keep a copy for each step of the caller's loop.
    return "reference", "one step cannot repay converting the weights"


def _serves_in_torch(call: Call) -> bool:
    """Whether torch's own layer is the best where there is no cuDNN, as on Apple's or AMD's GPU."""
    return not traced() and call.hx.dtype in _KERNEL_DTYPES and builtin.can_run(call)


def _serves_in_triton(call: Call) -> bool:
    """Whether cuDNN cannot run the call, and Triton's kernels can check themselves first."""
    possible = not traced() and chip.is_default_on(call.hx.device)
    return possible and bool(
        _objection("cudnn", call) or support.objection(call.hx.device, product_dtype(call.hx))
    )


def choose(backend: str, call: Call) -> tuple[str, str]:
    """The backend that will run and the reason. A named one that cannot is an error."""
    if backend == "auto":
        if not call.per_sample and (shortcut := _for_one_step(call)):
            return shortcut
        reason = "the fastest on this device that is known to be right"
        for candidate in _FASTEST_FIRST.get(call.hx.device.type, _ON_ACCELERATORS):
            if candidate == "torch" and not _serves_in_torch(call):
                continue
            if candidate == "triton" and not _serves_in_triton(call):
                continue
            if (objection := _objection(candidate, call) or _drawback(candidate, call)) is None:
                return candidate, reason
            reason = f"not {candidate}, because {objection}"
        return "reference", reason
    require_backend(backend)
    if (objection := _objection(backend, call)) is not None:
        raise BackendError(
            f'backend="{backend}" cannot serve this call: {objection}. Use backend="auto".'
        )
    return backend, "asked for by name"


def explain(backend: str, call: Call) -> str:
    chosen, reason = choose(backend, call)
    if (backend, chosen) == ("auto", "triton"):
        kernels = operator.kernels_of(chosen, call.hx.device)
        if kernels.has_failed_check(call.to(product_dtype(call.hx))):
            return "reference: not triton, because a kernel has failed its self-check"
    if chosen == "cpu" and stream.is_short(call):
        reason += ". So few frames go through all layers in one native call"
    if chosen == "cudnn" and call.resets is not None:
        reason += ". It runs the pieces between resets as sequences of their own"
        if not cudnn.masks_known(call):
            reason += ", after one wait to read the masks from the device"
    if chosen == "cudnn" and (cause := cudnn.why_copied(call, _cudnn_dtype(call))):
        reason += f". It copies the weights, {cause}"
    return f"{chosen}: {reason}"


def run(backend: str, call: Call) -> tuple[Tensor, Tensor]:
    """Return the outputs `[T, B, directions * P]` and the last states, shaped like `call.hx`."""
    if exporting_onnx() and not recording():
        return onnx.run(call)
    chosen, _ = choose(backend, call)
    if call.per_sample:
        return run_stack(partial(reference.layer, math=per_sample.WholeWeights), call)
    chosen = "reference" if recording() or counting_flops() else chosen
    if (backend, chosen) == ("auto", "triton"):
        return _in_triton(call, checks=True)
    return _RUN[chosen](call)
