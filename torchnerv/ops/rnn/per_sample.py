"""The reference for the weights that `call_for_per_sample_grads` and Opacus put into a module.

Those take part only in `F.linear`, as a whole and with the batch on the input's first axis.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchnerv.ops.rnn.cells import TorchMath
from torchnerv.utils.arguments import is_integer
from torchnerv.utils.ranges import checked_ids


class WholeWeights(TorchMath):
    """The operations of a step, in the form that such weights allow."""

    @staticmethod
    def linear(x: Any, weight: Any, bias: Any = None, rows: slice | None = None) -> Any:
        return F.linear(x, weight, bias)[..., rows or slice(None)]

    @staticmethod
    def project(input: Tensor, w_ih: Tensor, b_ih: Tensor | None) -> Tensor:
        if is_integer(input):
            input = F.one_hot(checked_ids(input, w_ih.shape[1]), w_ih.shape[1]).to(w_ih.dtype)
        return F.linear(input.transpose(0, 1), w_ih, b_ih).transpose(0, 1)
