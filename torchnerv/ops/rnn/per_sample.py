"""The reference for the weights that `call_for_per_sample_grads` and Opacus put into a module.

Those take part only in `F.linear`, as a whole and with the batch on the input's first axis.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchnerv.ops.rnn import reference
from torchnerv.ops.rnn.cells import TorchMath, Weights
from torchnerv.utils.arguments import is_integer
from torchnerv.utils.masks import without_padding
from torchnerv.utils.ranges import checked_ids


class _WholeWeights(TorchMath):
    @staticmethod
    def linear(x: Any, weight: Any, bias: Any = None, rows: slice | None = None) -> Any:
        return F.linear(x, weight, bias)[..., rows or slice(None)]


def layer(
    input: Tensor,
    h: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    cell: str,
) -> tuple[Tensor, Tensor]:
    """Do what `reference.layer` does."""
    x, size = without_padding(input, lengths), weights.w_ih.shape[1]
    if is_integer(x):
        x = F.one_hot(checked_ids(x, size), size).to(h.dtype)
    projected = F.linear(x.transpose(0, 1), weights.w_ih, weights.b_ih).transpose(0, 1)
    return reference.recurrence(
        _WholeWeights, projected, h, weights, lengths, resets, reverse, cell
    )
