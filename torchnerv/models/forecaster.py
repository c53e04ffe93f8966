"""The model of the recipe `forecast`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv.models.signal_model import SignalModel
from torchnerv.nn import GRU
from torchnerv.utils.arguments import positive

_STEPS = 14  # of the GRU, each of which reads a patch of rows
_LINEAR_RATE = 0.3  # slows the learning of the linear map, whose inputs are many and alike
_MAPS = 4  # from a column's latest rows to what it says of the others


class Forecaster(SignalModel):
    """Gives the next rows of a table from its latest, both in the table's own units.

    Each target is forecast from its own past, less its recent mean, by a GRU over patches of rows
    and by a linear map. All targets share those two. A second linear map corrects a target from
    all columns, where validation has found that this `helps`.

    Args:
        columns, targets: The names of the inputs, and of those among them that are forecast.
        lookback, horizon: The rows that it takes and gives.
        step, unit: The time from row to row, such as 3600 `"seconds"`.
        precision: `"float32"`, or `"float64"` for values whose changes that would round away. It
            is the dtype of an export's input and output.
        hidden_size, dropout: Of the GRU's state.

    Shape:
        `[batch, lookback, columns]` to `[batch, horizon, targets]`, in the input's dtype.
    """

    scale: Tensor  # each column's standard deviation in the training rows
    helps: Tensor  # 1 for each target that gets the correction, and else 0
    places: Tensor

    def __init__(
        self,
        columns: Sequence[str],
        targets: Sequence[str],
        lookback: int,
        horizon: int,
        step: float = 1,
        unit: str = "counts",
        precision: str = "float32",
        hidden_size: int = 64,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.columns, self.targets = list(columns), list(targets)
        self.lookback, self.horizon = positive("lookback", lookback), positive("horizon", horizon)
        self.step, self.unit, self.precision = step, unit, precision
        self._patch = -(-lookback // _STEPS)
        self._latest = min(lookback, max(2 * self._patch, min(horizon, 256), 24))
        self.gru, self.dropout = GRU(self._patch, hidden_size), nn.Dropout(dropout)
        self.head = nn.Linear(hidden_size, horizon)
        self.linear = nn.Linear(lookback, horizon, bias=False)
        self.maps = nn.Linear(self._latest, _MAPS * horizon, bias=False)
        self.mix = nn.Linear(_MAPS * len(columns), len(targets), bias=False)
        self.doubt = nn.Parameter(torch.zeros(len(targets)))
        for weight in (*self.head.parameters(), self.linear.weight, self.mix.weight):
            nn.init.zeros_(weight)
        self.register_buffer("scale", torch.ones(len(columns)))
        self.register_buffer("helps", torch.zeros(len(targets)))
        places = torch.tensor([self.columns.index(name) for name in targets])
        self.register_buffer("places", places, persistent=False)

    def parts(self, window: Tensor) -> tuple[Tensor, Tensor]:
        """Return the forecast from each target's own past, and the correction from all columns."""
        # The level goes first, in the window's dtype, so that no change is lost in a large offset.
        last = window[:, -1:]
        past = ((window - last).to(self.scale.dtype) / self.scale).transpose(1, 2)
        own = past.index_select(1, self.places)
        level = own[..., -self._patch :].mean(2, keepdim=True)
        own = own - level
        # A window that varies far less than its column, as in a long trend, is magnified.
        size = (3 * (own.square().mean(2, keepdim=True) + 1e-20).sqrt()).clamp(max=1)
        patches = (own / size)[..., self.lookback % self._patch :].flatten(0, 1)
        _, state = self.gru(patches.unflatten(1, (-1, self._patch)).transpose(0, 1))
        shape = self.head(self.dropout(state[0])).unflatten(0, (-1, len(self.targets)))
        change = level + size * shape + self.linear(_LINEAR_RATE * own)
        hints = self.maps(past[..., -self._latest :] - past.mean(2, keepdim=True))
        correction = self.mix(hints.unflatten(2, (_MAPS, -1)).flatten(1, 2).transpose(1, 2))
        # Where other columns tell more, the correction first takes back the target's own forecast.
        departure = (change - level - own.mean(2, keepdim=True)).detach().transpose(1, 2)
        correction = correction - 3 * self.doubt * departure
        scale = self.scale.index_select(0, self.places)
        change = (change.transpose(1, 2) * scale).to(last.dtype)
        return last.index_select(2, self.places) + change, (correction * scale).to(last.dtype)

    def forward(self, window: Tensor) -> Tensor:
        forecast, correction = self.parts(window)
        return forecast + self.helps.to(window.dtype) * correction

    def example(self) -> tuple[Tensor, dict[int, str]]:
        waves = torch.arange(self.lookback * len(self.columns)).view(1, self.lookback, -1).sin()
        return (waves * self.scale).to(getattr(torch, self.precision)), {0: "batch"}

    def metadata(self) -> dict[str, Any]:
        names = ("columns", "targets", "lookback", "horizon", "step", "unit")
        return {name: getattr(self, name) for name in names}
