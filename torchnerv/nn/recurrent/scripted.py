"""The layers as calls of torch's own functions, in the subset of Python that TorchScript takes.

A model that is scripted or traced through these runs where only torch is installed.
"""

from types import FunctionType
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchnerv._compat.modules import ExportedToScript
from torchnerv._compat.recurrent import RecurrentBase


def as_in_torch(forward: Any) -> Any:
    """Return a cell's `forward` under the name `in_torch`, since TorchScript goes by that name."""
    method = FunctionType(forward.__code__, forward.__globals__, "in_torch", forward.__defaults__)
    method.__annotations__ = forward.__annotations__
    return method


class Scriptable(RecurrentBase):
    """Has TorchScript compile `forward_tensor` and `forward_packed` in the place of `forward`."""

    __constants__ = [*RecurrentBase.__constants__, "reset_after", "bias_gates"]  # noqa: RUF012
    __overloads__: ClassVar[Any] = {"forward": ["forward_packed", "forward_tensor"]}

    def first_state(self, like: Tensor, rows: int, width: int) -> Tensor:
        count = self.num_layers * (2 if self.bidirectional else 1)
        return torch.zeros(count, rows, width, dtype=like.dtype, device=like.device)


class WithOneState(Scriptable):
    def in_torch(self, x: Tensor, sizes: Tensor | None, hx: Tensor) -> tuple[Tensor, Tensor]:
        if not self.reset_after or (self.bias and self.bias_gates != "rzn"):
            raise RuntimeError("TorchScript has no GRU with reset_after=False or with bias_gates")
        self.check_forward_args(x, hx, sizes)
        weights, layers, training = self.listed_weights(), self.num_layers, self.training
        bias, dropout, both, first = self.bias, self.dropout, self.bidirectional, self.batch_first
        if sizes is None:
            if self.mode == "GRU":
                return torch.gru(x, hx, weights, bias, layers, dropout, training, both, first)
            if self.mode == "RNN_TANH":
                return torch.rnn_tanh(x, hx, weights, bias, layers, dropout, training, both, first)
            return torch.rnn_relu(x, hx, weights, bias, layers, dropout, training, both, first)
        if self.mode == "GRU":
            return torch.gru(x, sizes, hx, weights, bias, layers, dropout, training, both)
        if self.mode == "RNN_TANH":
            return torch.rnn_tanh(x, sizes, hx, weights, bias, layers, dropout, training, both)
        return torch.rnn_relu(x, sizes, hx, weights, bias, layers, dropout, training, both)

    @ExportedToScript
    def forward_tensor(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        axis, batched = 0 if self.batch_first else 1, input.dim() != 2
        input = input if batched else input.unsqueeze(axis)
        if hx is None:
            hx = self.first_state(input, input.size(axis), self.hidden_size)
        elif not batched:
            hx = hx.unsqueeze(1)
        output, h_n = self.in_torch(input, None, hx)
        return (output, h_n) if batched else (output.squeeze(axis), h_n.squeeze(1))

    @ExportedToScript
    def forward_packed(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        data, sizes, order, back = input
        if hx is None:
            hx = self.first_state(data, int(sizes[0]), self.hidden_size)
        output, h_n = self.in_torch(data, sizes, self.permute_hidden(hx, order))
        return PackedSequence(output, sizes, order, back), self.permute_hidden(h_n, back)


class WithTwoStates(Scriptable):
    get_expected_cell_size = torch.nn.LSTM.get_expected_cell_size
    check_forward_args = cast(Any, torch.nn.LSTM.check_forward_args)
    permute_hidden = cast(Any, torch.nn.LSTM.permute_hidden)

    def first_states(self, like: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        h = self.first_state(like, rows, self.proj_size if self.proj_size > 0 else self.hidden_size)
        return h, self.first_state(like, rows, self.hidden_size)

    def in_torch(
        self, x: Tensor, sizes: Tensor | None, hx: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        self.check_forward_args(x, hx, sizes)
        weights, layers, training = self.listed_weights(), self.num_layers, self.training
        bias, dropout, both, first = self.bias, self.dropout, self.bidirectional, self.batch_first
        if sizes is None:
            return torch.lstm(x, hx, weights, bias, layers, dropout, training, both, first)
        return torch.lstm(x, sizes, hx, weights, bias, layers, dropout, training, both)

    @ExportedToScript
    def forward_tensor(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        axis, batched = 0 if self.batch_first else 1, input.dim() != 2
        input = input if batched else input.unsqueeze(axis)
        if hx is None:
            hx = self.first_states(input, input.size(axis))
        elif not batched:
            hx = hx[0].unsqueeze(1), hx[1].unsqueeze(1)
        output, h, c = self.in_torch(input, None, hx)
        return (output, (h, c)) if batched else (output.squeeze(axis), (h.squeeze(1), c.squeeze(1)))

    @ExportedToScript
    def forward_packed(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        data, sizes, order, back = input
        if hx is None:
            hx = self.first_states(data, int(sizes[0]))
        output, h, c = self.in_torch(data, sizes, self.permute_hidden(hx, order))
        return PackedSequence(output, sizes, order, back), self.permute_hidden((h, c), back)
