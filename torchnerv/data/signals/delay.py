"""The number of samples by which a recording of an effect's output lags its input."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_SECONDS = 5
_EXCERPT = 2**20  # samples
_ONSET = 0.3  # of the correlation's peak


class Arrival(NamedTuple):
    """The lags at which a correlation rises and peaks, and how clear that peak is.

    Unrelated recordings have a clarity of under 1.
    """

    onset: int
    peak: int
    clarity: float


def _distortions(x: Tensor) -> Tensor:
    """Return what may resemble any circuit's output: the input, clipped and rectified."""
    x = (x - x.mean()) / x.std()
    return torch.stack([x, (2 * x).tanh(), (20 * x).tanh(), x.abs()])


def arrival(
    x: np.ndarray, y: np.ndarray, rate: int, guess: Callable[[Tensor], Tensor] | None = None
) -> Arrival:
    """Correlate the target `y` with distortions of the input `x`, in its liveliest stretch.

    The spectra are nearly whitened, so that attacks and overtones count as much as a held note,
    whose periods all look alike, and the sign is ignored, since a circuit may invert. A `guess`
    makes the target's likeness of `[1, samples]` from the input. It needs neither, and whitening
    would stress the faint bands in which it errs most.
    """
    starts = range(0, max(1, min(len(x), len(y)) - _EXCERPT // 2), _EXCERPT // 2)
    start = max(starts, key=lambda i: np.abs(np.diff(x[i : i + _EXCERPT])).sum())
    span = slice(start, min(start + _EXCERPT, len(x), len(y)))
    guesses = (guess or _distortions)(torch.from_numpy(x[span]))
    signals = torch.cat([guesses, torch.from_numpy(y[span])[None]]).double().diff()
    length = signals.shape[1]
    fade = (torch.arange(length) * 50 / length).clamp(max=1)  # or the cuts would match at lag 0
    reach = min(length // 2, MAX_SECONDS * rate)
    spectra = torch.fft.rfft(signals * fade * fade.flip(0), 1 << (length + reach).bit_length())
    sizes = spectra.abs()
    spectra = spectra / (sizes + 1e-3 * sizes.mean(1, True)) ** (0 if guess else 0.75)
    spectra = spectra / torch.view_as_real(spectra).norm(dim=(1, 2))[:, None]
    found = torch.fft.irfft(spectra[:-1].conj() * spectra[-1], norm="forward") / 2
    found = (found if guess else found.abs())[:, torch.arange(-reach, reach + 1)].nan_to_num()
    best = found[found.amax(1).argmax()].numpy()
    first = max(0, (peak := int(best.argmax())) - rate // 200)
    onset = first + int((best[first:] >= _ONSET * best[peak]).argmax())
    by_chance = max(0.03, 0.1 / max(1, length / rate) ** 0.5, 6 / length**0.5)
    return Arrival(onset - reach, peak - reach, float(best[peak]) / by_chance)


def delays(arrivals: list[Arrival], rate: int) -> list[int]:
    """Return each pair's delay. It errs early, since no causal model can learn a target that leads.

    A peak moves a little with the music and the knobs, and the same effect must not come with
    different shifts. So pairs whose arrivals agree share a peak, and all share the way from there
    to the onset, which the clearest pair shows.
    """
    clearest, slack = sorted(arrivals, key=lambda one: -one.clarity), max(1, rate // 16000)
    peaks: dict[Arrival, int] = {}
    for one in clearest:
        agreeing = (
            peak for peak in peaks.values() if one.onset - slack <= peak <= one.peak + slack
        )
        peaks[one] = next(agreeing, one.peak)
    rise = clearest[0].peak - clearest[0].onset + max(1, rate // 12000)
    return [peaks[one] - rise for one in arrivals]
