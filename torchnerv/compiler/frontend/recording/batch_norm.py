"""Spells out the updates of running statistics, which the schema of a batch norm hides."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

aten = torch.ops.aten

BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
"""Each takes `x, gain, bias, running_mean, running_var, training, momentum, eps`."""

Call = tuple[Any, tuple[Any, ...], dict[str, Any], Any]
"""An operator, its arguments and keywords, and its result."""


def updated_statistics(args: Sequence[Any]) -> list[torch.Tensor]:
    """Return the running statistics that a batch norm with these arguments writes to."""
    return [x for x in args[3:5] if x is not None] if args[5] else []


def spelled_out(op: Callable[..., Any], args: Sequence[Any], result: Any) -> list[Call]:
    """Return a batch norm that has run as one with no running statistics, and their updates."""
    calls: list[Call] = [(op, (*args[:3], None, None, *args[5:]), {}, result)]

    def run(op: Callable[..., Any], *args: Any) -> Any:
        calls.append((op, args, {}, op(*args)))
        return calls[-1][3]

    # Its results hold the statistics, which saves a pass over `x`. The variance is then accurate
    # relative to its sum with `eps`, which is all that a batch norm uses.
    x, (_, mean, scale, *_), (momentum, eps) = args[0], result, map(float, args[6:8])
    count, widened = x.numel() // x.shape[1], run(aten.pow.Tensor_Scalar, scale, -2)
    variance = run(aten.relu.default, run(aten.sub.Tensor, widened, eps))
    shares = momentum, momentum * count / (count - 1) if count > 1 else math.nan
    for running, new, share in zip(args[3:5], (mean, variance), shares, strict=True):
        if running is not None:  # the real operator has made these writes
            calls.append((aten.mul_.Tensor, (running, 1 - momentum), {}, running))
            calls.append((aten.add_.Tensor, (running, new), {"alpha": share}, running))
    return calls
