"""The arguments of a GRU in the one form that every backend takes."""

from typing import NamedTuple

from torch import Tensor


class Weights(NamedTuple):
    """One layer in one direction, with the gates stacked in the order r, z, n."""

    w_ih: Tensor  # [3H, I]
    w_hh: Tensor  # [3H, H]
    b_ih: Tensor | None = None  # [3H]
    b_hh: Tensor | None = None


class Call(NamedTuple):
    """A time-major, batched call whose shapes, devices and dtypes have been checked.

    The values of `lengths` and of token ids are for the backend to check.
    """

    input: Tensor  # [T, B, I], or int64 token ids [T, B]
    hx: Tensor  # [layers * directions, B, H]
    weights: list[Weights]  # in the order of `hx`
    lengths: Tensor | None = None  # int64 [B]
    resets: Tensor | None = None  # bool [T, B]
    directions: int = 1
    reset_after: bool = True
    dropout: float = 0.0  # between layers; zero outside training
