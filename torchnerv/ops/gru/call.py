"""The arguments of a GRU in the one form that every backend takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Weights(NamedTuple):
    """One layer in one direction, with the gates stacked in the order r, z, n."""

    w_ih: Tensor  # [3H, I]
    w_hh: Tensor  # [3H, H]
    b_ih: Tensor | None = None  # [3H]
    b_hh: Tensor | None = None


class Flat(NamedTuple):
    """The buffer that holds a module's parameters for cuDNN: see `cudnn.flat`."""

    buffer: Tensor
    slots: list[tuple[int, torch.Size]]  # offsets and shapes
    spare: list[bool]  # whether no parameter lives in the slot


class Call(NamedTuple):
    """A time-major, batched call whose shapes, devices and dtypes have been checked.

    The values of `lengths` and of token ids are for the backend to check.
    """

    input: Tensor  # [T, B, I], or int64 token ids [T, B]
    hx: Tensor  # [layers * directions, B, H]
    weights: list[Weights]  # in the order of `hx`
    lengths: Tensor | None = None  # int64 [B], on the weights' device or the host
    resets: Tensor | None = None  # bool [T, B]
    directions: int = 1
    reset_after: bool = True
    dropout: float = 0.0  # between layers; zero outside training
    flat: Flat | None = None

    @property
    def layers(self) -> int:
        return len(self.weights) // self.directions

    def to(self, dtype: torch.dtype) -> "Call":
        """The call with its floats in another dtype."""
        if dtype == self.hx.dtype:
            return self

        def cast(tensor: Any) -> Any:
            return tensor.to(dtype) if tensor is not None and tensor.is_floating_point() else tensor

        weights = [Weights(*map(cast, layer)) for layer in self.weights]
        return self._replace(input=cast(self.input), hx=cast(self.hx), weights=weights)
