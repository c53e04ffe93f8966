"""A model that finds spoken words in a stream of samples, and the rule that reads its outputs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchnerv.models.signal_model import SignalModel
from torchnerv.nn import GRU, Filterbank
from torchnerv.nn.filterbank import frame_sizes

NO_WORD, BEGUN, FIRST_WORD = 0, 1, 2
OWN_CLASSES = ("(no word)", "(word begun)")
LATENCY = 10  # steps by which the outputs lag the sound
QUIET, RELEASE = 0.8, 0.3  # see `find_words`


def hop_at(sample_rate: int) -> int:
    """Return the samples in a step, which has two of the filterbank's frames."""
    return 2 * frame_sizes(sample_rate)[1]


class Word(NamedTuple):
    """A word of the class `label`, from the step `start` up to the step `end`."""

    start: int
    end: int
    label: int
    probability: float


def find_words(probabilities: Iterable[Sequence[float]], threshold: float) -> Iterator[Word]:
    """Yield the words of a stream, given a `Spotter`'s outputs for it, as `[time, classes]`.

    A word starts after the last step that is surely no word. It is found when its probability has
    reached `threshold`, and ends when that has fallen to `RELEASE` of its peak.
    """
    start, label, peak = 0, NO_WORD, 0.0
    for step, row in enumerate([*map(float, row)] for row in probabilities):
        if peak >= threshold and row[label] < RELEASE * peak:
            yield Word(start - LATENCY, step - LATENCY, label, peak)
            start, peak = step, 0.0
        if peak < threshold and row[NO_WORD] > QUIET:
            start = step + 1
        if (best := max(row[FIRST_WORD:])) > peak:
            label, peak = row.index(best, FIRST_WORD), best


class Spotter(SignalModel):
    """A `Filterbank` and a `GRU` that say, for each step of 20 ms, what was heard 10 steps before.

    The classes are no word, a word that has begun, and then the `words`. Only a word's last steps
    have its own class. So it is named once it has been heard whole, and a repeat is told apart.

    Args:
        sample_rate: In Hz. A step is `hop` samples, from -1 to 1.
        words: The names of the words to spot.
        threshold: The probability from which a word counts as found.

    Shape:
        - samples: `[T, B, hop]`.
        - output: probabilities `[T, B, 2 + len(words)]`.
        - state: the last step's samples `[1, B, hop]`, and the GRU's state.
    """

    def __init__(
        self,
        sample_rate: int,
        words: Sequence[str],
        hidden_size: int = 128,
        num_layers: int = 2,
        num_bins: int = 40,
        threshold: float = 0.5,
    ) -> None:
        super().__init__()
        if taken := set(OWN_CLASSES).intersection(words):
            raise ValueError(
                f"the label {min(taken)!r} is the name of one of a spotter's own classes: rename "
                "it, or list the other labels in data.keywords"
            )
        if not isinstance(threshold, float) or not 0 < threshold < 1:
            raise ValueError(f"threshold must be above 0 and under 1, got {threshold!r}")
        self.classes, self.threshold = [*OWN_CLASSES, *words], threshold
        self.filterbank = Filterbank(sample_rate, num_bins)
        self.sample_rate, self.hop = sample_rate, hop_at(sample_rate)
        self.front = nn.Linear(2 * num_bins, hidden_size)
        self.gru = GRU(hidden_size, hidden_size, num_layers)
        self.output = nn.Linear(hidden_size, len(self.classes))

    def forward(
        self, samples: Tensor, state: Sequence[Tensor] | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return the probabilities and the next state. A stream starts anew at each of `resets`."""
        if samples.dim() != 3 or samples.shape[2] != self.hop:
            raise ValueError(f"samples must be [T, B, {self.hop}], got {list(samples.shape)}")
        last, hidden = (torch.zeros_like(samples[:1]), None) if state is None else state
        before = torch.cat([last, samples[:-1]])
        if resets is not None:
            before = before.masked_fill(resets[..., None], 0)
        # Two steps hold two frames. Under the floor lie only digital silence and 16-bit rounding.
        frames = self.filterbank(torch.cat([before, samples], 2)).flatten(2).clamp(min=0)
        # Taking out most of the level, which varies far more than the spectrum, speeds up learning.
        frames = (frames - 0.75 * frames.mean(2, keepdim=True) - 3) / 2
        x, hidden = self.gru(self.front(frames.to(self.front.weight)).relu(), hidden, resets=resets)
        return self.output(x).softmax(2, frames.dtype), (samples[-1:], hidden)

    def example(self) -> tuple[Tensor, dict[int, str]]:
        noise = torch.randn(5, 1, self.hop, generator=torch.Generator().manual_seed(0))
        return 0.1 * noise, {0: "time", 1: "batch"}

    def metadata(self) -> dict[str, Any]:
        rule = {"threshold": self.threshold, "quiet": QUIET, "release": RELEASE, "latency": LATENCY}
        return {"classes": self.classes, "sample_rate": self.sample_rate, "hop": self.hop} | rule
