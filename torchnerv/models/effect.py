"""A model of an amplifier or a pedal, sample by sample."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv.models.signal_model import SignalModel
from torchnerv.nn import GRU, LSTM, Denormalize, Normalize
from torchnerv.utils.arguments import Lengths, positive
from torchnerv.utils.trees import mapped

_CELLS = {"gru": GRU, "lstm": LSTM}


class Effect(SignalModel):
    """Gives an output sample for each input sample and the knobs' values, in their own units.

    In evaluation mode `state=None` is `initial_state`, which has settled on silence. A reset, and
    None in training, is a state of zeros, which needs a warm-up.

    Args:
        sample_rate: The only one at which the model sounds as it should.
        knobs: The names of the knobs, whose values follow the sample in each frame.
        ranges: The lowest and highest value of each knob in training.
        hidden_size, num_layers, backend: Those of the recurrent layer.
        cell: `"gru"` or `"lstm"`.

    Shape:
        - inputs: `[T, B, 1 + len(knobs)]`.
        - outputs: `[T, B, 1]`.

    Example:
        >>> model = Effect(8000, ["gain"], [[0, 10]]).eval()
        >>> model(torch.tensor([[[0.1, 5.0]], [[0.2, 5.0]]]))[0].shape
        torch.Size([2, 1, 1])
    """

    def __init__(
        self,
        sample_rate: int,
        knobs: Sequence[str] = (),
        ranges: Sequence[Sequence[float]] = (),
        hidden_size: int = 32,
        num_layers: int = 1,
        cell: str = "gru",
        backend: Any = "auto",
    ) -> None:
        super().__init__()
        if cell not in _CELLS:
            raise ValueError(f"cell must be one of {', '.join(_CELLS)}, got {cell!r}")
        self.sample_rate, self.knobs = positive("sample_rate", sample_rate), list(knobs)
        self.ranges = dict(zip(knobs, ranges, strict=True))
        self.normalize, self.denormalize = Normalize(1 + len(knobs)), Denormalize(1)
        self.recurrent = _CELLS[cell](1 + len(knobs), hidden_size, num_layers, backend=backend)
        self.output = nn.Linear(hidden_size, 1)

    def frames(self, samples: Tensor, knobs: Sequence[float] | None = None) -> Tensor:
        """Return the inputs for samples of `[T, B]`. Each knob is by default in mid-range."""
        knobs = [sum(ends) / 2 for ends in self.ranges.values()] if knobs is None else knobs
        samples, like = samples.to(self.output.weight), self.output.weight
        return torch.cat([samples[..., None], like.new_tensor(knobs).expand(*samples.shape, -1)], 2)

    @torch.no_grad()
    def initial_state(self, batch_size: int, knobs: Sequence[float] | None = None) -> Any:
        """Return the state after a second of silence, with the knobs as for `frames`."""
        silence = self.normalize(self.frames(torch.zeros(self.sample_rate, 1), knobs))
        state: Any = None
        for part in silence.split(2**14):  # cuDNN limits the steps of a call
            state = self.recurrent(part, state)[1]
        return mapped(lambda part: part.repeat(1, batch_size, 1), Tensor, state)

    def forward(
        self,
        inputs: Tensor,
        state: Any = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Return the outputs and the state to go on from. The other arguments are the layer's."""
        if state is None and not self.training:
            state = self.initial_state(inputs.shape[1])
        hidden, state = self.recurrent(
            self.normalize(inputs), state, lengths=lengths, resets=resets
        )
        return self.denormalize(self.output(hidden)), state

    def example(self) -> tuple[Tensor, dict[int, str]]:
        samples = self.normalize.std[0].cpu() * torch.arange(8.0).sin()
        return self.frames(samples[:, None]), {0: "time", 1: "batch"}

    def metadata(self) -> dict[str, Any]:
        ranges = [f"{low:g} to {high:g}" for low, high in self.ranges.values()]
        knobs = {"knobs": self.knobs, "knob_ranges": ranges} if self.knobs else {}
        return {"sample_rate": self.sample_rate, "latency": 0} | knobs
