"""The GRU over whole sequences."""

import warnings
from typing import overload

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchnerv.nn.gru_base import Bias, GRUBase
from torchnerv.ops.arguments import Lengths, as_lengths, as_resets, positive
from torchnerv.ops.gru import dispatch, packing
from torchnerv.ops.gru.call import Call


def _reordered(state: Tensor, rows: Tensor | None) -> Tensor:
    return state if rows is None else state.index_select(1, rows)


class GRU(GRUBase):
    """Runs `torch.nn.GRU` with optional biases, either reset placement, lengths, resets and ids.

    Each step computes, with the gates stacked in the order r, z, n in every parameter:

    ```text
    r = sigmoid(W_ir x + b_ir + W_hr h + b_hr)
    z = sigmoid(W_iz x + b_iz + W_hz h + b_hz)
    n = tanh(W_in x + b_in + r * (W_hn h + b_hn))      if reset_after
    n = tanh(W_in x + b_in + W_hn (r * h) + b_hn)      otherwise
    h' = (1 - z) * n + z * h
    ```

    The positional arguments, the parameters and their initialisation are `torch.nn.GRU`'s.
    `GRU.forward` gives the shapes of a call.

    Args:
        input_size: The number of input features, or of distinct token ids.
        hidden_size: The width of the state.
        num_layers: The number of stacked layers, each of which reads the output of the one below.
        bias: `True`, `False`, or `"input"` for the `b_i*` alone.
        batch_first: Whether the input, the output and `resets` have the batch before time.
        dropout: The probability of dropout on the output of every layer but the last.
        bidirectional: Whether each layer also runs from the last step to the first.
        device: The parameters' device.
        dtype: The parameters' dtype.
        bias_gates: The gates that have a bias. An absent bias is no parameter, so with `"z"` each
            bias vector is `hidden_size` long.
        reset_after: Whether r scales the recurrent product (torch, cuDNN) or the state before it.
        backend: `"auto"`, `"reference"`, `"cpu"`, `"cudnn"`, `"triton"` or `"stepped"`. A named
            backend that cannot serve a call raises with the reason.

    Raises:
        TypeError: A size is not an integer.
        ValueError: A size is under 1, or `bias`, `bias_gates`, `dropout` or `backend` is invalid.

    Example:
        >>> gru = GRU(3, 8, num_layers=2)
        >>> output, h_n = gru(torch.randn(5, 4, 3))
        >>> output.shape, h_n.shape
        (torch.Size([5, 4, 8]), torch.Size([2, 4, 8]))
    """

    mode, proj_size = "GRU", 0  # read by code that takes any of torch's RNNs

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: Bias = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias_gates: str = "rzn",
        reset_after: bool = True,
        backend: str = "auto",
    ) -> None:
        super().__init__(input_size, hidden_size, bias, bias_gates, reset_after, backend)
        self.num_layers = positive("num_layers", num_layers)
        if isinstance(dropout, bool) or not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be a probability from 0 to 1, got {dropout!r}")
        if dropout and num_layers == 1:
            warnings.warn(
                "dropout acts between layers, so it does nothing with num_layers=1", stacklevel=2
            )
        self.batch_first = batch_first
        self.dropout = float(dropout)
        self.bidirectional = bidirectional
        directions = ["", "_reverse"] if bidirectional else [""]
        for layer in range(num_layers):
            inputs = len(directions) * self.hidden_size if layer else self.input_size
            for direction in directions:
                self._add_weights(f"_l{layer}{direction}", inputs, device=device, dtype=dtype)
        self.reset_parameters()
        self.flatten_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction, as in `torch.nn.GRU`."""
        return [[getattr(self, name) for name in names] for names in self._names]

    @overload
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]: ...

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor | PackedSequence, Tensor]:
        """Run every layer over a batch of sequences.

        Args:
            input: Features, as a tensor or a `PackedSequence`. Integers without the last axis are
                token ids, and give the result of one-hot input.
            hx: The first state of each layer and direction. Zeros by default.
            lengths: The real steps of each row, 0 to T. Later steps give zero output, leave the
                state alone and pass no gradient, whatever the input holds there.
            resets: True starts a new sequence at that step: it begins from a zero state, and no
                gradient crosses the border.

        Returns:
            The last layer's output at every step, which is packed if the input is, and the last
            state `h_n` of each layer and direction.

        Shape:
            - input: `[T, B, input_size]`, or `[T, B]` of ids.
            - output: `[T, B, directions * hidden_size]`.
            - hx and h_n: `[num_layers * directions, B, hidden_size]`.
            - lengths: `[B]`.
            - resets: `[T, B]`.

            With `batch_first`, `[T, B]` becomes `[B, T]`. An unbatched call leaves out B.

        Raises:
            ValueError: A shape, dtype or device does not fit, a length is outside 0 to T, or a
                `PackedSequence` comes with `lengths` or `resets`.
            IndexError: A token id is outside `[0, input_size)`. On a GPU it is a device assertion.
            BackendError: The backend that was asked for by name cannot serve the call.

        Example:
            >>> ids = torch.tensor([[1, 4], [2, 0], [3, 0]])
            >>> output, h_n = GRU(5, 8)(ids, lengths=[3, 1])
            >>> output.any(-1).tolist()  # the padding is zeros
            [[True, True], [True, False], [True, False]]
        """
        call, batched, places = self._call(input, hx, lengths, resets)
        output, h_n = dispatch.gru(self.backend, call)
        if isinstance(input, PackedSequence):
            assert places is not None
            frames = PackedSequence(packing.packed(output, places), *input[1:])
            return frames, _reordered(h_n, input.unsorted_indices)
        if not batched:
            return output.squeeze(1), h_n.squeeze(1)
        return output.transpose(0, 1) if self.batch_first else output, h_n

    def explain(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> str:
        """Say which backend this call would use, and why, without running it.

        The arguments and the checks of their shapes are those of `GRU.forward`.

        Returns:
            The backend's name, a colon and the reason.

        Example:
            >>> GRU(3, 8).explain(torch.randn(5, 4, 3))
            'cpu: the fastest on this device that is known to be right'
        """
        return dispatch.explain(self.backend, self._call(input, hx, lengths, resets)[0])

    def _call(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None,
        lengths: Lengths | None,
        resets: Tensor | None,
    ) -> tuple[Call, bool, Tensor | None]:
        """The call in standard form, whether it came batched, and where packed frames went."""
        places = order = None
        if isinstance(input, PackedSequence):
            if lengths is not None or resets is not None:
                raise ValueError(
                    "a PackedSequence takes neither lengths nor resets: pass a padded tensor"
                )
            lengths, order = packing.other_sizes(input.batch_sizes), input.sorted_indices
            places = packing.positions(lengths, input.data.device)
            input = packing.padded(input.data, places, len(input.batch_sizes), len(lengths))
        weights = self._weights()
        like = weights[0].w_hh
        input, sizes = self._input(input, like, axes=2)
        if resets is not None:
            resets = as_resets(resets, sizes, like.device)

        batched = len(sizes) == 2
        if not batched:
            input, resets = input[:, None], None if resets is None else resets[:, None]
        elif self.batch_first and places is None:
            input, resets = input.transpose(0, 1), None if resets is None else resets.t()
        batch = input.shape[1]
        if batched:
            hx = self._state(hx, like, (len(weights), batch, self.hidden_size))
        else:
            hx = self._state(hx, like, (len(weights), self.hidden_size))[:, None]
        call = Call(
            input,
            _reordered(hx, order),
            weights,
            None if lengths is None else as_lengths(lengths, batch, like.device),
            resets,
            2 if self.bidirectional else 1,
            self.reset_after,
            self.dropout if self.training else 0.0,
            self._flat,
        )
        return call, batched, places

    def extra_repr(self) -> str:
        return self._describe(
            num_layers=1, bias=True, batch_first=False, dropout=0.0, bidirectional=False
        )
