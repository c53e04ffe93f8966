"""The arguments of a recurrent layer in the one form that every backend takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv.ops.rnn.cells import Weights, cell_name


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
    hx: Tensor  # [layers * directions, B, S], with an LSTM's h and c side by side
    weights: list[Weights]  # in the order of `hx`
    lengths: Tensor | None = None  # int64 [B], on the weights' device or the host
    resets: Tensor | None = None  # bool [T, B]
    directions: int = 1
    reset_after: bool = True  # which only a GRU can have off
    dropout: float = 0.0  # between layers; zero outside training
    flat: Flat | None = None
    mode: str = "GRU"
    per_sample: bool = False  # whether the weights collect a gradient for each row

    @property
    def layers(self) -> int:
        return len(self.weights) // self.directions

    @property
    def cell(self) -> str:
        """The key of its step in `cells.CELLS`."""
        return cell_name(self.mode, self.reset_after)

    @property
    def has_ids(self) -> bool:
        return self.input.dtype == torch.int64

    def to(self, dtype: torch.dtype) -> "Call":
        """Return the call with its floats in another dtype."""
        if dtype == self.hx.dtype:
            return self

        def cast(tensor: Any) -> Any:
            return tensor.to(dtype) if tensor is not None and tensor.is_floating_point() else tensor

        weights = [Weights(*map(cast, layer)) for layer in self.weights]
        return self._replace(input=cast(self.input), hx=cast(self.hx), weights=weights)


class LayerCall(NamedTuple):
    """The part of a `Call` that one layer computes in one direction."""

    input: Tensor
    hx: Tensor  # [B, S]
    weights: Weights
    lengths: Tensor | None  # on the input's device, like the resets
    resets: Tensor | None
    reverse: bool
    cell: str
