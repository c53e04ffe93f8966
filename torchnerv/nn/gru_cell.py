"""One step of the GRU."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from torchnerv._compat.modules import QConfigOf
from torchnerv._compat.recurrent import name_weights, weight_names
from torchnerv.nn.gru_base import GRUBase
from torchnerv.nn.recurrent.arguments import cell_call
from torchnerv.nn.recurrent.parameters import (
    Bias,
    backend_of,
    create_parameters,
    described,
    own_options,
    weights_of,
)
from torchnerv.nn.recurrent.scripted import as_in_torch
from torchnerv.nn.recurrent.streaming import start_stream, streamed
from torchnerv.nn.tracing import leaf_call, leaf_function
from torchnerv.ops.rnn import dispatch
from torchnerv.ops.rnn.call import Call
from torchnerv.utils.arguments import is_integer


class GRUCell(GRUBase, nn.GRUCell):
    """Computes one step of `torchnerv.nn.GRU`, as `torch.nn.GRUCell` does for torch's.

    The equations are those of `GRU`. `GRUCell.forward` gives the shapes of a call.

    Args:
        input_size: The number of input features, or of distinct token ids.
        hidden_size: The width of the state.
        bias: `True`, `False`, or `"input"` for the input's biases alone.
        device: The parameters' device.
        dtype: The parameters' dtype.
        bias_gates: The gates that have a bias, out of `"rzn"`.
        reset_after: Whether r scales the recurrent product (torch, cuDNN) or the state before it.
        backend: One of the backends of `GRU`.

    Raises:
        TypeError: A size is not an integer.
        ValueError: A size is under 1, or `bias`, `bias_gates` or `backend` is invalid.

    Example:
        >>> cell, h = GRUCell(3, 8), None
        >>> for x in torch.randn(5, 4, 3):
        ...     h = cell(x, h)
        >>> h.shape
        torch.Size([4, 8])
    """

    __constants__ = [*nn.GRUCell.__constants__, "reset_after", "bias_gates"]  # noqa: RUF012
    qconfig, in_torch = QConfigOf(nn.GRUCell), as_in_torch(nn.GRUCell.forward)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: Bias = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias_gates: str = "rzn",
        reset_after: bool = True,
        backend: str = "auto",
    ) -> None:
        super().__init__(input_size, hidden_size, bias, bias_gates, reset_after, backend)
        create_parameters(self, {"": self.input_size}, device=device, dtype=dtype)
        for name in ("bias_ih", "bias_hh"):
            if not hasattr(self, name):
                self.register_parameter(name, None)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Add a parameter. As in torch's cell, a bias that is added later takes effect."""
        super().register_parameter(name, param)
        names = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
        if name in names and all(hasattr(self, own) for own in ("_all_weights", *names)):
            name_weights(self, [names if param is not None else weight_names(self)[0]])

    def forward(
        self, input: Tensor, hx: Tensor | None = None, resets: Tensor | None = None
    ) -> Tensor:
        """Advance the state by one step.

        Args:
            input: Features, or token ids, which give the result of one-hot input.
            hx: The current state. Zeros by default.
            resets: Where true, the step begins from a zero state.

        Returns:
            The next state.

        Shape:
            - input: `[B, input_size]`, or `[B]` of ids.
            - hx and the result: `[B, hidden_size]`.
            - resets: `[B]`.

            An unbatched call leaves out B.

        Raises:
            ValueError: A shape, dtype or device does not fit.
            IndexError: A token id is outside `[0, input_size)`. On a GPU it is a device assertion.
            BackendError: The backend that was asked for by name cannot serve the call.
        """
        if torch.jit.is_scripting():
            assert resets is None, "a scripted cell takes no resets"
            if not self.reset_after or (self.bias and self.bias_gates != "rzn"):
                raise RuntimeError(
                    "TorchScript has no GRUCell with reset_after=False or bias_gates"
                )
            return self.in_torch(input, hx)
        else:  # noqa: RET505 (TorchScript skips only a whole branch)
            results = streamed(self, input, hx, resets)
            if results:
                return results[1]
            node = leaf_call(self, GRUCell, input, hx, resets)
            return run_cell(self, input, hx, resets) if node is None else node

    def explain(
        self, input: Tensor, hx: Tensor | None = None, *, resets: Tensor | None = None
    ) -> str:
        """Say which backend this call would use, and why, without running it.

        The arguments and the checks of their shapes are those of `GRUCell.forward`.

        Returns:
            The backend's name, a colon and the reason.

        Example:
            >>> GRUCell(3, 8, backend="reference").explain(torch.randn(4, 3))
            'reference: asked for by name'
        """
        return dispatch.explain(backend_of(self), _checked(self, input, hx, resets)[0])

    def __prepare_scriptable__(self) -> Self:
        if options := own_options(self):
            raise RuntimeError(f"TorchScript has no GRUCell with {options}: use torch.export")
        return self

    def extra_repr(self) -> str:
        return described(self)


def _checked(cell: GRUCell, *arguments: Any) -> tuple[Call, bool]:
    weights = weights_of(cell)
    return cell_call(cell, weights, weights[0].w_hh, *arguments)


@leaf_function
def run_cell(cell: Any, input: Any, hx: Any, resets: Any) -> Tensor:
    """Do what the cell's `forward` does, for any call."""
    if torch.jit.is_tracing() and resets is None and not (own_options(cell) or is_integer(input)):
        return cell.in_torch(input, hx)
    call, batched = _checked(cell, input, hx, resets)

    def results(output: Tensor, h_n: Tensor) -> tuple[Tensor, Tensor]:
        return output, h_n.squeeze(0 if batched else (0, 1))

    if found := start_stream(cell, call, input, hx, resets, results):
        return found[1]
    _, h = results(*dispatch.run(backend_of(cell), call))
    return h.clone()  # a view cannot be detached in place
