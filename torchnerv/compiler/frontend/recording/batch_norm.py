"""Spells out the updates of running statistics, which the schema of a batch norm hides."""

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

    def run(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls.append((op, args, kwargs, op(*args, **kwargs)))
        return calls[-1][3]

    x, momentum = run(aten.detach.default, args[0]), float(args[6])
    if x.dtype != (dtype := updated_statistics(args)[0].dtype):
        x = run(aten._to_copy.default, x, dtype=dtype)
    variance, mean = run(aten.var_mean.correction, x, [0, *range(2, x.dim())], correction=1)
    for running, new in zip(args[3:5], (mean, variance), strict=True):
        if running is not None:  # the real operator has made these writes
            calls.append((aten.mul_.Tensor, (running, 1 - momentum), {}, running))
            calls.append((aten.add_.Tensor, (running, new), {"alpha": momentum}, running))
    return calls
