"""Spells Python's other tests of tensors as tests of a boolean, which a kernel can assume."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _nonzero(input: Tensor) -> Tensor | None:
    return input != 0 if input.dtype != torch.bool and input.numel() == 1 else None


def _equal(input: Tensor, other: Tensor) -> Tensor | None:
    is_alike = (input.shape, input.dtype, input.device) == (other.shape, other.dtype, other.device)
    return (input == other).all() if is_alike else None


def _close(*args: Any, **kwargs: Any) -> Tensor:
    return torch.isclose(*args, **kwargs).all()


TESTS: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero), _nonzero),
    **dict.fromkeys((Tensor.equal, torch.equal), _equal),
    **dict.fromkeys((Tensor.allclose, torch.allclose), _close),
}
"""For each of those functions, what gives its answer as a boolean tensor, or else None."""


def spelled_test(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Return the boolean tensor that has a call's answer, if the call is one of the `TESTS`."""
    if function not in TESTS or any(x.layout != torch.strided for x in args if torch.is_tensor(x)):
        return None
    return TESTS[function](*args, **kwargs)


class SpelledTests(TorchFunctionMode):
    """Within it, a step that is not recorded makes its tests as a recorded one does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        answer = spelled_test(func, args, kwargs or {})
        return func(*args, **kwargs or {}) if answer is None else bool(answer)
