"""The step of each recurrent layer.

A step is written once, in the few operations of `Math`. With `TorchMath` it is the reference, and
with `lowered.LoweredMath` it is what the compiler makes a kernel of.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.utils.arguments import is_integer
from torchnerv.utils.ranges import checked_ids


class Weights(NamedTuple):
    """One layer in one direction, with G gates stacked in torch's order.

    P is the width of the output, which is H unless an LSTM projects it by `w_hr`.
    """

    w_ih: Tensor  # [G * H, I]
    w_hh: Tensor  # [G * H, P]
    b_ih: Tensor | None = None  # [G * H]
    b_hh: Tensor | None = None
    w_hr: Tensor | None = None  # [P, H]


class TorchMath:
    """The operations of a step, besides arithmetic, on tensors."""

    sigmoid, tanh, relu = map(staticmethod, (torch.sigmoid, torch.tanh, torch.relu))

    @staticmethod
    def chunks(x: Any, count: int) -> Sequence[Any]:
        """Return so many equal parts of the features."""
        return x.chunk(count, -1)

    @staticmethod
    def linear(x: Any, weight: Any, bias: Any = None, rows: slice | None = None) -> Any:
        """Return `x @ weight.T + bias`, or only the features that some `rows` give."""
        if rows is None:
            return F.linear(x, weight, bias)
        return F.linear(x, weight[rows], None if bias is None else bias[rows])

    @staticmethod
    def project(input: Tensor, w_ih: Tensor, b_ih: Tensor | None) -> Tensor:
        """Return `W_i x + b_i` for all steps. For a token id, the product is a column of W_i."""
        if not is_integer(input):
            return F.linear(input, w_ih, b_ih)
        columns = F.embedding(checked_ids(input, w_ih.shape[1]), w_ih.t())
        return columns if b_ih is None else columns + b_ih


Math = Any
"""`TorchMath`, or a class with the same functions for another kind of value."""


def gru(m: Math, projected: Any, w: Weights, h: Any) -> tuple[Any]:
    i_r, i_z, i_n = m.chunks(projected, 3)
    h_r, h_z, h_n = m.chunks(m.linear(h, w.w_hh, w.b_hh), 3)
    r, z = m.sigmoid(i_r + h_r), m.sigmoid(i_z + h_z)
    n = m.tanh(i_n + r * h_n)
    return ((1 - z) * n + z * h,)


def gru_reset_before(m: Math, projected: Any, w: Weights, h: Any) -> tuple[Any]:
    (i_r, i_z, i_n), border = m.chunks(projected, 3), 2 * h.shape[-1]
    h_r, h_z = m.chunks(m.linear(h, w.w_hh, w.b_hh, slice(border)), 2)
    r, z = m.sigmoid(i_r + h_r), m.sigmoid(i_z + h_z)
    n = m.tanh(i_n + m.linear(r * h, w.w_hh, w.b_hh, slice(border, None)))
    return ((1 - z) * n + z * h,)


def lstm(m: Math, projected: Any, w: Weights, h: Any, c: Any) -> tuple[Any, Any]:
    i, f, g, o = m.chunks(projected + m.linear(h, w.w_hh, w.b_hh), 4)
    c = m.sigmoid(f) * c + m.sigmoid(i) * m.tanh(g)
    h = m.sigmoid(o) * m.tanh(c)
    return h if w.w_hr is None else m.linear(h, w.w_hr), c


def rnn_tanh(m: Math, projected: Any, w: Weights, h: Any) -> tuple[Any]:
    return (m.tanh(projected + m.linear(h, w.w_hh, w.b_hh)),)


def rnn_relu(m: Math, projected: Any, w: Weights, h: Any) -> tuple[Any]:
    return (m.relu(projected + m.linear(h, w.w_hh, w.b_hh)),)


class Cell(NamedTuple):
    """One kind of layer.

    Attributes:
        name: torch's name for the mode, where it has one.
        step: Takes a `Math`, the projected input `W_i x + b_i`, the weights and the parts of the
            state. It returns the next state's parts, of which the first is also the output.
        gates: How many are stacked in each weight.
        states: How many parts the state has.
        builtin: The name of torch's own function for such a layer, if it has one.
    """

    name: str
    step: Callable[..., tuple[Any, ...]]
    gates: int
    states: int
    builtin: str | None

    def widths(self, w_hh: Sequence[int]) -> list[int]:
        """Return the width of each part of the state, given the shape of `w_hh`."""
        return [w_hh[1], w_hh[0] // self.gates][: self.states]

    def parts(self, state: Tensor, w_hh: Tensor) -> Sequence[Tensor]:
        """Return the parts of a state that has them side by side."""
        return state.split(self.widths(w_hh.shape), -1) if self.states > 1 else (state,)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Return a state with its parts side by side, which is how all backends take it."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)


CELLS: dict[str, Cell] = {
    cell.name: cell
    for cell in (
        Cell("GRU", gru, 3, 1, "gru"),
        Cell("GRU_RESET_BEFORE", gru_reset_before, 3, 1, None),
        Cell("LSTM", lstm, 4, 2, "lstm"),
        Cell("RNN_TANH", rnn_tanh, 1, 1, "rnn_tanh"),
        Cell("RNN_RELU", rnn_relu, 1, 1, "rnn_relu"),
    )
}
"""The cells by their names. The argument `cell` of a function is such a name."""


def cell_name(mode: str, reset_after: bool) -> str:
    return mode if reset_after else "GRU_RESET_BEFORE"
