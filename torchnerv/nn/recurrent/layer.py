"""The base of `GRU`, `LSTM` and `RNN`."""

import warnings
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchnerv.nn.recurrent.arguments import Form, layer_call, mode_of
from torchnerv.nn.recurrent.parameters import (
    Recurrent,
    backend_of,
    create_parameters,
    described,
    own_options,
    weights_of,
)
from torchnerv.nn.recurrent.scripted import Scriptable
from torchnerv.nn.recurrent.streaming import start_stream, streamed
from torchnerv.nn.tracing import leaf_call, leaf_function
from torchnerv.ops.rnn import dispatch
from torchnerv.ops.rnn.call import Call
from torchnerv.utils.arguments import Lengths, is_integer, positive


class RecurrentLayer(Recurrent, Scriptable):
    """A stack of recurrent layers over whole sequences, which is an instance of `nn.RNNBase`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.forward is not RecurrentLayer.forward and "__overloads__" not in vars(cls):
            cls.__overloads__ = {}  # TorchScript must compile the subclass's own `forward`

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, Any]:
        """Run every layer over a batch of sequences.

        Args:
            input: Features, as a tensor or a `PackedSequence`. Integers without the last axis are
                token ids, and give the result of one-hot input.
            hx: The first state of each layer and direction, which for an LSTM is the pair
                `(h_0, c_0)`. Zeros by default.
            lengths: The real steps of each row, 0 to T. Later steps give zero output, leave the
                state alone and pass no gradient, whatever the input holds there.
            resets: True starts a new sequence at that step: it begins from a zero state, and no
                gradient crosses the border.

        Returns:
            The last layer's output at every step, which is packed if the input is, and the last
            state of each layer and direction, in the form of `hx`.

        Shape:
            - input: `[T, B, input_size]`, or `[T, B]` of ids.
            - output: `[T, B, directions * hidden_size]`.
            - each tensor of the state: `[num_layers * directions, B, hidden_size]`.
            - lengths: `[B]`.
            - resets: `[T, B]`.

            With `batch_first`, `[T, B]` becomes `[B, T]`. An unbatched call leaves out B. An LSTM's
            `proj_size` takes the place of `hidden_size` in all but c.

        Raises:
            ValueError: A shape, dtype or device does not fit, a length is outside 0 to T, or a
                `PackedSequence` comes with `lengths` or `resets`.
            IndexError: A token id is outside `[0, input_size)`. On a GPU it is a device assertion.
            BackendError: The backend that was asked for by name cannot serve the call.

        Example:
            >>> from torchnerv.nn import GRU
            >>> ids = torch.tensor([[1, 4], [2, 0], [3, 0]])
            >>> output, h_n = GRU(5, 8)(ids, lengths=[3, 1])
            >>> output.any(-1).tolist()  # the padding is zeros
            [[True, True], [True, False], [True, False]]
        """
        # No argument is keyword-only, since the tracing ONNX exporter passes all by position.
        if lengths is None and (results := streamed(self, input, hx, resets)):
            return results
        node = leaf_call(self, RecurrentLayer, input, hx, lengths=lengths, resets=resets)
        return run_layer(self, input, hx, lengths, resets) if node is None else node

    def explain(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> str:
        """Say which backend this call would use, and why, without running it.

        The arguments and the checks of their shapes are those of `forward`.

        Returns:
            The backend's name, a colon and the reason.

        Example:
            >>> from torchnerv.nn import GRU
            >>> GRU(3, 8).explain(torch.randn(5, 4, 3))
            'cpu: the fastest on this device that is known to be right'
        """
        return dispatch.explain(backend_of(self), _checked(self, input, hx, lengths, resets)[0])

    def __prepare_scriptable__(self) -> Self:
        if options := own_options(self):
            raise RuntimeError(f"TorchScript has no {self.mode} with {options}: use torch.export")
        self.listed_weights()  # which brings the list up to date
        return self

    def extra_repr(self) -> str:
        defaults = {"proj_size": 0, "num_layers": 1, "bias": True, "batch_first": False}
        own = {"nonlinearity": "tanh"} if mode_of(self).startswith("RNN") else {}
        return described(self, **defaults, dropout=0.0, bidirectional=False, **own)


def create_stack(
    layer: RecurrentLayer,
    num_layers: int,
    batch_first: bool,
    dropout: float,
    bidirectional: bool,
    **factory: Any,
) -> None:
    """Finish the construction of a layer, with the options that all kinds have."""
    layer.num_layers = positive("num_layers", num_layers)
    if isinstance(dropout, bool) or not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be a probability from 0 to 1, got {dropout!r}")
    if dropout and num_layers == 1:
        warnings.warn(
            "dropout acts between layers, so it does nothing with num_layers=1", stacklevel=3
        )
    layer.batch_first, layer.bidirectional = bool(batch_first), bool(bidirectional)
    layer.dropout, directions = float(dropout), ["", "_reverse"] if bidirectional else [""]
    above = len(directions) * (layer.proj_size or layer.hidden_size)
    inputs = {
        f"_l{k}{direction}": above if k else layer.input_size
        for k in range(num_layers)
        for direction in directions
    }
    create_parameters(layer, inputs, **factory)


def _checked(layer: RecurrentLayer, *arguments: Any) -> tuple[Call, Form]:
    weights = weights_of(layer)
    return layer_call(layer, weights, weights[0].w_hh, *arguments)


@leaf_function
def run_layer(layer: Any, input: Any, hx: Any, lengths: Any, resets: Any) -> tuple[Any, Any]:
    """Do what the layer's `forward` does, for any call."""
    backend, packed = backend_of(layer), isinstance(input, PackedSequence)
    if torch.jit.is_tracing() and lengths is None and resets is None:
        has_ids = is_integer(input.data if packed else input)
        if not has_ids and layer.mode == mode_of(layer) and not own_options(layer):
            return (layer.forward_packed if packed else layer.forward_tensor)(input, hx)
    call, form = _checked(layer, input, hx, lengths, resets)
    if not packed and (results := start_stream(layer, call, input, hx, resets, form.results)):
        return results
    return form.results(*dispatch.run(backend, call))
