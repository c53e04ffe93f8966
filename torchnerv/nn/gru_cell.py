"""One step of the GRU."""

import torch
from torch import Tensor

from torchnerv.nn.gru_base import Bias, GRUBase
from torchnerv.ops.arguments import as_resets
from torchnerv.ops.gru import dispatch
from torchnerv.ops.gru.call import Call


class GRUCell(GRUBase):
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
        self._add_weights("", self.input_size, device=device, dtype=dtype)
        for name in ("bias_ih", "bias_hh"):
            if not hasattr(self, name):
                self.register_parameter(name, None)
        self.reset_parameters()
        self.flatten_parameters()

    def forward(
        self, input: Tensor, hx: Tensor | None = None, *, resets: Tensor | None = None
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
        call, batched = self._call(input, hx, resets)
        _, h_n = dispatch.gru(self.backend, call)
        return h_n.squeeze(
            0 if batched else (0, 1)
        ).clone()  # a view could not be detached in place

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
        return dispatch.explain(self.backend, self._call(input, hx, resets)[0])

    def _call(self, input: Tensor, hx: Tensor | None, resets: Tensor | None) -> tuple[Call, bool]:
        weights = self._weights()
        like = weights[0].w_hh
        input, sizes = self._input(input, like, axes=1)
        hx = self._state(hx, like, (*sizes, self.hidden_size))
        added = (None,) if sizes else (None, None)
        if resets is not None:
            resets = as_resets(resets, sizes, like.device)[added]
        call = Call(
            input[added],
            hx[added],
            weights,
            resets=resets,
            reset_after=self.reset_after,
            flat=self._flat,
        )
        return call, bool(sizes)

    def extra_repr(self) -> str:
        return self._describe()
