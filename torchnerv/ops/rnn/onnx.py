"""Each layer as one of ONNX's own operators, so that an exported model takes any length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.ops.rnn.call import Call, LayerCall
from torchnerv.ops.rnn.cells import CELLS, TorchMath, Weights, joined
from torchnerv.ops.rnn.stack import run_stack
from torchnerv.ops.rnn.tokens import as_features
from torchnerv.utils.masks import without_padding
from torchnerv.utils.transfer import to_device


class _Operator(NamedTuple):
    name: str
    order: tuple[int, ...]  # for each of its gates, the place among torch's
    attributes: dict[str, Any]
    activation: str | None = None


_OPERATORS = {
    "GRU": _Operator("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "GRU_RESET_BEFORE": _Operator("GRU", (1, 0, 2), {"linear_before_reset": 0}),
    "LSTM": _Operator("LSTM", (0, 3, 1, 2), {}),
    "RNN_TANH": _Operator("RNN", (0,), {}, "Tanh"),
    "RNN_RELU": _Operator("RNN", (0,), {}, "Relu"),
}


def _as_loop(call: LayerCall) -> tuple[Tensor, Tensor]:
    from torchnerv.loops.scan import scan

    input, hx, weights, lengths, resets, reverse, cell = call
    if not input.is_floating_point():
        input, (weights,) = as_features(without_padding(input, lengths), [weights])

    def step(state: list[Tensor], projected: Tensor) -> tuple[list[Tensor], Tensor]:
        after = CELLS[cell].step(TorchMath, projected, weights, *state)
        return list(after), after[0]

    first = [part.clone() for part in CELLS[cell].parts(hx, weights.w_hh)]
    projected = TorchMath.project(input, weights.w_ih, weights.b_ih)
    last, output = scan(
        step, first, projected, backend="stepped", reverse=reverse, lengths=lengths, resets=resets
    )
    return output, joined(last)


def _operands(directions: list[Weights], order: tuple[int, ...]) -> list[Tensor | None]:
    """Return the operator's W, R and B, which have an axis for the directions."""

    def reordered(stacked: Tensor) -> Tensor:
        size = len(stacked) // len(order)
        return torch.cat([stacked[k * size : (k + 1) * size] for k in order])

    def biases(own: Weights) -> Tensor:
        zeros = own.w_hh.new_zeros(len(own.w_hh))
        return torch.cat([zeros if b is None else reordered(b) for b in (own.b_ih, own.b_hh)])

    has_bias = any(own.b_ih is not None or own.b_hh is not None for own in directions)
    return [
        torch.stack([reordered(own.w_ih) for own in directions]),
        torch.stack([reordered(own.w_hh) for own in directions]),
        torch.stack([biases(own) for own in directions]) if has_bias else None,
    ]


def _as_node(
    input: Tensor,
    first: Sequence[Tensor],
    directions: list[Weights],
    lengths: Tensor | None,
    cell: str,
) -> tuple[Tensor, list[Tensor]]:
    """Return a layer's output and the parts of its last state, for all of its directions."""
    if not input.is_floating_point():
        input, directions = as_features(without_padding(input, lengths), directions)
    (name, order, attributes, activation), count = _OPERATORS[cell], len(directions)
    (steps, batch), hidden = input.shape[:2], directions[0].w_hh.shape[1]
    attributes = attributes | {"hidden_size": hidden}
    attributes["direction"] = "forward" if count == 1 else "bidirectional"
    if activation is not None:
        attributes["activations"] = [activation] * count
    output, *last = torch.onnx.ops.symbolic_multi_out(
        name,
        [input, *_operands(directions, order), None if lengths is None else lengths.int(), *first],
        attributes,
        dtypes=[first[0].dtype] * (1 + len(first)),
        shapes=[[steps, count, batch, hidden], *[[count, batch, hidden]] * len(first)],
    )
    if lengths is not None:  # ONNX Runtime zeroes the state of an empty row
        pairs = zip(last, first, strict=True)
        last = [torch.where(lengths[:, None] > 0, new, old) for new, old in pairs]
    if count == 1:
        return output.squeeze(1), last
    # A 0 keeps an axis as it is, so the graph need not read its sizes.
    inputs = [output.transpose(1, 2), torch.tensor([0, 0, count * hidden], device=output.device)]
    shape = [steps, batch, count * hidden]
    return torch.onnx.ops.symbolic("Reshape", inputs, dtype=output.dtype, shape=shape), last


def run(call: Call) -> tuple[Tensor, Tensor]:
    """Export a call. With resets or a projection, which ONNX's operators lack, it is a `Scan`."""
    if torch.jit.is_tracing():
        raise RuntimeError(
            "with an option or an argument that torch's lacks, a torchnerv layer exports to ONNX "
            "only with dynamo=True"
        )
    if call.resets is not None or call.weights[0].w_hr is not None:
        return run_stack(_as_loop, call)
    x, parts, lasts = call.input, CELLS[call.cell].parts(call.hx, call.weights[0].w_hh), []
    lengths = None if call.lengths is None else to_device(call.lengths, x.device)
    for start in range(0, len(call.weights), call.directions):
        own = slice(start, start + call.directions)
        first = parts if call.layers == 1 else [part[own] for part in parts]
        x = F.dropout(x, call.dropout) if start and call.dropout else x
        x, last = _as_node(x, first, call.weights[own], lengths, call.cell)
        lasts.append(last)
    return x, joined([torch.cat(layers) for layers in zip(*lasts, strict=True)])
