"""Runs torch's `GRU`, `LSTM` and `RNN` on torchnerv's kernels, with torch's meaning."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchnerv._compat.calls import capturing_graph
from torchnerv._compat.recurrent import CALLED_BY_RNN_FORWARD
from torchnerv.nn.recurrent.layer import run_layer
from torchnerv.nn.recurrent.parameters import GATES, Recurrent
from torchnerv.nn.recurrent.replace import OURS
from torchnerv.nn.recurrent.streaming import streamed
from torchnerv.utils.operators import autocasting, recording

_OPTIONS = {"reset_after": True, "bias_gates": GATES, "_flat": None}
"""The options of torchnerv's layers that make them torch's."""

_FEWEST_STEPS, _FEWEST_STEPS_BESIDE_ONEDNN, _WIDE = 8, 32, 2**22
"""Training gains from so many steps on, or from two if a step has so many multiplications."""


def torch_class(kind: type) -> Any:
    """Return torch's `GRU`, `LSTM` or `RNN` if the class is that or its subclass, or else None."""
    if issubclass(kind, Recurrent):  # `replace_rnns` has made it ours
        return None
    return next((theirs for theirs in OURS if issubclass(kind, theirs)), None)


def why_no_kernels(kind: type) -> str | None:
    """Return why a subclass of one of torch's layers has to keep torch's `forward`."""
    theirs = torch_class(kind)
    for name in (*CALLED_BY_RNN_FORWARD, "check_forward_args", "check_input", *_OPTIONS):
        if getattr(kind, name, None) is not getattr(theirs, name, None):
            return f"it has a {name} of its own"
    return None


@cache
def with_kernels(theirs: Any, only_for_gain: bool) -> type:
    """Return the subclass of one of torch's layers whose `forward` runs kernels where it can."""

    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        steps = 0 if capturing_graph() else _steps_for_a_kernel(self, input)
        if steps > 1 and (not only_for_gain or _gains(self, input, steps)):
            try:
                return streamed(self, input, hx, None) or run_layer(self, input, hx, None, None)
            except (TypeError, ValueError):
                pass  # torch has its own error for such arguments
        return theirs.forward(self, input, hx)

    members = {"forward": forward, "_first_backend": "auto", "__module__": theirs.__module__}
    return type(theirs.__name__, (theirs,), members | _OPTIONS)


def _steps_for_a_kernel(layer: nn.RNNBase, input: Any) -> int:
    """Return a call's length, or 0 if it is for torch. On a GPU, torch's layers are cuDNN's."""
    is_packed = isinstance(input, PackedSequence)
    frames = input.data if is_packed else input
    if type(frames) is not Tensor or frames.dtype not in (torch.float32, torch.float64):
        return 0
    if not frames.is_cpu or frames.dim() < 2 or not frames.numel():
        return 0
    if recording() or autocasting(frames.device):
        return 0
    axis = int(layer.batch_first and frames.dim() == 3)
    return len(input.batch_sizes) if is_packed else frames.shape[axis]


def _gains(layer: nn.RNNBase, input: Any, steps: int) -> bool:
    """Whether a call repays what it costs to set a kernel up, which is little for inference."""
    if not layer.training and not torch.is_grad_enabled():
        return True
    in_onednn = layer.mode == "LSTM" and type(input) is Tensor and input.dtype == torch.float32
    rows = input.data.numel() // (steps * layer.input_size)
    is_wide = rows * layer.hidden_size**2 >= _WIDE
    return is_wide or steps >= (_FEWEST_STEPS_BESIDE_ONEDNN if in_onednn else _FEWEST_STEPS)
