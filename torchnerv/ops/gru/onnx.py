"""One layer as ONNX's own GRU operator, so that an exported model takes any length."""

import torch
from torch import Tensor

from torchnerv.ops.gru import reference
from torchnerv.ops.gru.call import Weights
from torchnerv.ops.gru.tokens import as_features
from torchnerv.ops.masks import without_padding
from torchnerv.ops.scan.operator import scan


def _reordered(stacked: Tensor) -> Tensor:
    """From torch's gate order to ONNX's, with an axis for the direction."""
    r, z, n = stacked.chunk(3)
    return torch.cat([z, r, n])[None]


def layer(
    input: Tensor,
    hx: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    reset_after: bool,
) -> tuple[Tensor, Tensor]:
    if torch.jit.is_tracing():
        raise RuntimeError("a torchnerv GRU exports to ONNX only with dynamo=True")
    if not input.is_floating_point():
        input, (weights,) = as_features(without_padding(input, lengths), [weights])
    w_ih, w_hh, b_ih, b_hh = weights
    if resets is not None:  # which that operator lacks

        def step(h: Tensor, projected: Tensor) -> tuple[Tensor, Tensor]:
            h = reference.step(projected, h, w_hh, b_hh, reset_after)
            return h, h

        projected = reference.project(input, w_ih, b_ih)
        return scan(
            step, hx, projected, reverse=reverse, lengths=lengths, resets=resets, backend="stepped"
        )[::-1]
    (steps, batch), (gates, hidden) = input.shape[:2], w_hh.shape
    biases = [_reordered(w_hh.new_zeros(gates) if b is None else b) for b in (b_ih, b_hh)]
    output, h_n = torch.onnx.ops.symbolic_multi_out(
        "GRU",
        [
            input,
            _reordered(w_ih),
            _reordered(w_hh),
            torch.cat(biases, dim=1),
            None if lengths is None else lengths.int(),
            hx[None],
        ],
        {
            "hidden_size": hidden,
            "direction": "reverse" if reverse else "forward",
            "linear_before_reset": int(reset_after),
        },
        dtypes=[hx.dtype, hx.dtype],
        shapes=[[steps, 1, batch, hidden], [1, batch, hidden]],
    )
    # ONNX Runtime zeroes the state of an empty row.
    state = h_n[0] if lengths is None else torch.where(lengths[:, None] > 0, h_n[0], hx)
    return output[:, 0], state
