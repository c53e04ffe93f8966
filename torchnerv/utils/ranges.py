"""Range checks on the values of integer tensors.

A Python `if` on tensor values breaks `torch.compile(fullgraph=True)`, `torch.export` and `vmap`,
so the checks run inside custom operators. On an accelerator they are device assertions, which
do not wait for the host.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.tensors import assert_on_device
from torchnerv.utils.operators import LIBRARY, define, exporting_onnx


def _require(values: Tensor, high: int, error: type[Exception], message: str) -> None:
    if values.numel() == 0:
        return
    lowest, highest = torch.aminmax(values)
    if not values.is_cpu:
        assert_on_device((lowest >= 0) & (highest <= high), message.format("value"))
    elif (low := int(lowest)) < 0 or int(highest) > high:
        raise error(message.format(low if low < 0 else int(highest)))


def require_ids(ids: Tensor, vocab_size: int) -> None:
    _require(ids, vocab_size - 1, IndexError, f"token id {{}} is outside [0, {vocab_size})")


def require_lengths(lengths: Tensor, steps: int) -> None:
    _require(lengths, steps, ValueError, f"length {{}} is outside 0 to {steps}, the input's steps")


def _traceable(
    name: str, require: Callable[[Tensor, int], None]
) -> Callable[[Tensor, int], Tensor]:
    # The operator returns the values, because a compiler drops one whose result is not used.
    def run(values: Tensor, bound: int) -> Tensor:
        require(values, bound)
        return values.clone()

    def batched(info: Any, axes: Any, values: Tensor, bound: int) -> tuple[Tensor, int | None]:
        return operator(values, bound), axes[0]

    def checked(values: Tensor, bound: int) -> Tensor:
        return values if exporting_onnx() else operator(values, bound)

    operator = define(name, run, fake=lambda values, bound: torch.empty_like(values))
    torch.library.register_vmap(operator, batched, lib=LIBRARY)
    return checked


checked_ids = _traceable("checked_ids", require_ids)
checked_lengths = _traceable("checked_lengths", require_lengths)
