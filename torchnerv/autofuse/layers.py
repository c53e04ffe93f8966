"""Runs torch's `GRU`, `LSTM` and `RNN` on torchnerv's kernels, with torch's meaning."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchnerv._compat.calls import capturing_graph
from torchnerv._compat.recurrent import CALLED_BY_RNN_FORWARD
from torchnerv.nn.recurrent.layer import run_layer
from torchnerv.nn.recurrent.parameters import GATES
from torchnerv.nn.recurrent.replace import OURS
from torchnerv.nn.recurrent.streaming import streamed
from torchnerv.utils.operators import autocasting, recording

_OPTIONS = {"reset_after": True, "bias_gates": GATES, "_flat": None}
"""The options of torchnerv's layers that make them torch's."""


def torch_class(kind: type) -> Any:
    """Return torch's `GRU`, `LSTM` or `RNN` if the class is that or its subclass, or else None."""
    return next((theirs for theirs in OURS if issubclass(kind, theirs)), None)


def why_no_kernels(kind: type) -> str | None:
    """Return why a subclass of one of torch's layers has to keep torch's `forward`."""
    theirs = torch_class(kind)
    for name in (*CALLED_BY_RNN_FORWARD, "check_forward_args", "check_input", *_OPTIONS):
        if getattr(kind, name, None) is not getattr(theirs, name, None):
            return f"it has a {name} of its own"
    return None


@cache
def with_kernels(theirs: Any) -> type:
    """Return the subclass of one of torch's layers whose `forward` runs kernels where they gain."""

    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        if not capturing_graph() and _gains(self, input):
            try:
                return streamed(self, input, hx, None) or run_layer(self, input, hx, None, None)
            except (TypeError, ValueError):
                pass  # torch has its own error for such arguments
        return theirs.forward(self, input, hx)

    members = {"forward": forward, "_first_backend": "auto", "__module__": theirs.__module__}
    return type(theirs.__name__, (theirs,), members | _OPTIONS)


def _gains(layer: nn.RNNBase, input: Any) -> bool:
    """Whether a kernel should run the call. Off the CPU, torch's layers are cuDNN's already."""
    is_packed = isinstance(input, PackedSequence)
    frames = input.data if is_packed else input
    if type(frames) is not Tensor or frames.dtype not in (torch.float32, torch.float64):
        return False
    if not frames.is_cpu or frames.dim() < 2 or not frames.numel():
        return False
    steps = frames.shape[int(layer.batch_first and frames.dim() == 3)]
    return steps > 1 and not recording() and not autocasting(frames.device)
