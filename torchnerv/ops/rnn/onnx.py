"""One layer as ONNX's own operator, so that an exported model takes any length."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv.ops.rnn.call import LayerCall
from torchnerv.ops.rnn.cells import CELLS, TorchMath, Weights, joined
from torchnerv.ops.rnn.tokens import as_features
from torchnerv.utils.masks import without_padding


class _Operator(NamedTuple):
    name: str
    order: tuple[int, ...]  # for each of its gates, the place among torch's
    attributes: dict[str, Any]


_OPERATORS = {
    "GRU": _Operator("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "GRU_RESET_BEFORE": _Operator("GRU", (1, 0, 2), {"linear_before_reset": 0}),
    "LSTM": _Operator("LSTM", (0, 3, 1, 2), {}),
    "RNN_TANH": _Operator("RNN", (0,), {"activations": ["Tanh"]}),
    "RNN_RELU": _Operator("RNN", (0,), {"activations": ["Relu"]}),
}


def _as_loop(
    input: Tensor, hx: Tensor, weights: Weights, cell: str, **options: Any
) -> tuple[Tensor, Tensor]:
    from torchnerv.loops.scan import scan

    def step(state: list[Tensor], projected: Tensor) -> tuple[list[Tensor], Tensor]:
        after = CELLS[cell].step(TorchMath, projected, weights, *state)
        return list(after), after[0]

    first = [part.clone() for part in CELLS[cell].parts(hx, weights.w_hh)]
    projected = TorchMath.project(input, weights.w_ih, weights.b_ih)
    last, output = scan(step, first, projected, backend="stepped", **options)
    return output, joined(last)


def layer(call: LayerCall) -> tuple[Tensor, Tensor]:
    """Export `reference.layer`. With resets or a projection, which ONNX lacks, it is a `Scan`."""
    if torch.jit.is_tracing():
        raise RuntimeError(
            "with an option or an argument that torch's lacks, a torchnerv layer exports to ONNX "
            "only with dynamo=True"
        )
    input, hx, weights, lengths, resets, reverse, cell = call
    if not input.is_floating_point():
        input, (weights,) = as_features(without_padding(input, lengths), [weights])
    if resets is not None or weights.w_hr is not None:
        return _as_loop(input, hx, weights, cell, reverse=reverse, lengths=lengths, resets=resets)
    (w_ih, w_hh, b_ih, b_hh, _), (name, order, attributes) = weights, _OPERATORS[cell]

    def reordered(stacked: Tensor) -> Tensor:
        gates = stacked.chunk(len(order))
        return torch.cat([gates[k] for k in order])[None]

    (steps, batch), (gates, hidden) = input.shape[:2], w_hh.shape
    biases = [reordered(w_hh.new_zeros(gates) if b is None else b) for b in (b_ih, b_hh)]
    parts = CELLS[cell].parts(hx, w_hh)
    output, *last = torch.onnx.ops.symbolic_multi_out(
        name,
        [
            input,
            reordered(w_ih),
            reordered(w_hh),
            torch.cat(biases, dim=1),
            None if lengths is None else lengths.int(),
            *(part[None] for part in parts),
        ],
        {"hidden_size": hidden, "direction": "reverse" if reverse else "forward", **attributes},
        dtypes=[hx.dtype] * (1 + len(parts)),
        shapes=[[steps, 1, batch, hidden], *[[1, batch, hidden]] * len(parts)],
    )
    state = joined(last)[0]
    # ONNX Runtime zeroes the state of an empty row.
    return output[:, 0], state if lengths is None else torch.where(lengths[:, None] > 0, state, hx)
