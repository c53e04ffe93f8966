"""One step of the GRU."""

import torch
from torch import Tensor

from torchnerv.nn.gru_base import Bias, GRUBase
from torchnerv.ops.arguments import as_resets
from torchnerv.ops.gru import dispatch
from torchnerv.ops.gru.call import Call


class GRUCell(GRUBase):
    """`torch.nn.GRUCell` with the options of `torchnerv.nn.GRU`, whose equations it computes."""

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
        """Return the next state, `[B, hidden_size]`.

        Args:
            input: `[B, input_size]`, or token ids `[B]`. The batch axis may be left out.
            hx: The current state. Zeros by default.
            resets: `[B]`. Where true, the step begins from a zero state.
        """
        call, batched = self._call(input, hx, resets)
        _, h_n = dispatch.gru(self.backend, call)
        return h_n.squeeze(
            0 if batched else (0, 1)
        ).clone()  # a view could not be detached in place

    def explain(
        self, input: Tensor, hx: Tensor | None = None, *, resets: Tensor | None = None
    ) -> str:
        """Say which backend this call would use, and why, without running it."""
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
