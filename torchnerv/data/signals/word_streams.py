"""Recordings of single words, joined into streams with gaps, gain and noise."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from torchnerv.data.readers.cache import prepared, progress
from torchnerv.data.readers.recording import Recording
from torchnerv.data.readers.sound import Sound
from torchnerv.data.readers.table import Arrays, Table
from torchnerv.errors import UserError
from torchnerv.models.spotter import BEGUN, LATENCY, NO_WORD, hop_at

_MUTED = 1e-5  # a third of a 16-bit step
STEPS = 2048  # in a stream, which is 41 s
LONGEST, _MARGIN = 300, 50  # frames of 10 ms in a word, and of its recording on either side


def samples_of(recording: Recording, rate: int) -> Iterator[np.ndarray]:
    """Yield a recording's samples in parts, and refuse those that a spotter cannot take."""
    with Sound.open(file := recording.file) as sound:
        if sound.rate != rate:
            raise UserError(f"{file} is at {sound.rate} Hz, but the model at {rate}: resample it")
        for part in sound.samples(recording.segment):
            if not (peak := np.abs(part).max()) < 10:  # a float file may overshoot somewhat
                raise UserError(f"{file} has a sample of {peak:g}, but samples lie from -1 to 1")
            yield part


def _extent(features: np.ndarray) -> tuple[int, int]:
    """Return the frames of a recording's word, without the silence or stray clicks around it."""
    decibels = 10 * np.log10(np.exp(features, dtype=float).sum(1))
    if not len(heard := decibels[decibels > 0]):
        return 0, 0
    top, background = heard.max(), np.percentile(heard, 10)
    excess = decibels - max(top - 35, min(background + 6, top - 15))
    loud = np.flatnonzero(excess > 0)
    sounds = np.split(loud, np.flatnonzero(np.diff(loud) > 25) + 1)
    sizes = np.array([excess[frames].sum() for frames in sounds])
    main = np.flatnonzero(sizes > sizes.max() / 10)
    return sounds[main[0]][0], sounds[main[-1]][-1] + 3  # a frame lasts almost three hops


class Clips:
    """The samples of some recordings, which stay in the cache, with the class of each.

    Attributes:
        rows: For each clip its class, its first sample, its word's start and end, and its own end.
            A long recording that is no word gives several clips.
    """

    def __init__(self, recordings: list[Recording], features: Table, ids: list[int], rate: int):
        self.rate, frame = rate, rate // 100

        def prepare(folder: Path) -> dict[str, Any]:
            borders = [0]
            with (folder / "samples").open("wb") as output:
                for recording in progress(recordings, "Samples", len(recordings)):
                    output.writelines(part.data for part in samples_of(recording, rate))
                    borders.append(output.tell() // 4)
            return {"borders": borders, "extents": [_extent(x["inputs"]) for x in features]}

        segments, files = [r.segment for r in recordings], [r.file for r in recordings]
        index, folder = prepared("words", [rate, segments], files, prepare)
        self._lease, self._file, rows = index.lease, folder / "samples", []
        places = pairwise(index["borders"]), frame * index["extents"]
        for recording, label, (first, last), extent in zip(recordings, ids, *places, strict=True):
            start, end = (first + extent).clip(max=last)
            if label == NO_WORD and start < end and last - first <= LONGEST * frame:
                rows.append((label, first, start, end, last))  # to be trimmed as words are
            elif label == NO_WORD:
                cuts = pairwise([*range(first, last, LONGEST * frame), last])
                rows += [(label, a, a, b, b) for a, b in cuts]
            elif 0 < end - start <= LONGEST * frame:
                room = _MARGIN * frame
                rows.append((label, max(first, start - room), start, end, min(last, end + room)))
            else:
                raise UserError(
                    f"{recording.where}: the sound lasts {(end - start) / rate:.1f} s, but a word "
                    "takes 0.03 to 3 s: mend or remove the row, or if it is no word, leave its "
                    "label out of data.keywords"
                )
        self.rows = np.array(rows, np.int64).reshape(-1, 5)

    def __str__(self) -> str:
        others = np.count_nonzero(self.rows[:, 0] == NO_WORD)
        return f"{len(self.rows) - others:,} words and {others:,} other clips"

    def read(self, first: int, last: int) -> np.ndarray:
        return np.fromfile(self._file, np.float32, last - first, offset=4 * first)


def _rms(x: np.ndarray) -> float:
    """Return a clip's level, which is 0 for a muted one."""
    return level + 1e-9 if (level := float(x.std())) > _MUTED else 0


def _between(rng: np.random.Generator, low: float, high: float) -> float:
    """Draw a number whose logarithm is uniform."""
    return low * (high / low) ** rng.random()


def _noise(rng: np.random.Generator, size: int, rate: int) -> np.ndarray:
    """Return noise of a random colour, or hum, which wavers a little, with a deviation of 1."""
    hertz = np.arange(rate + 1) / 2  # for a loop of two seconds
    spectrum = np.maximum(hertz, _between(rng, 10, 200)) ** -rng.choice([0, rng.uniform(-0.7, 1.5)])
    if rng.random() < 0.4:
        bends = 10 ** rng.normal(0, rng.random(), 12)
        spectrum *= np.interp(hertz, np.geomspace(40, rate / 2, 12), bends)
    if rng.random() < 0.3:
        pitch = round(2 * rng.choice([_between(rng, 45, 130), _between(rng, 45, rate / 2)]))
        lines = np.arange(pitch, rate + 1, pitch)[: int(_between(rng, 1, 60))]
        spectrum *= _between(rng, 1e-6, 0.1) / np.linalg.norm(spectrum)
        spectrum[lines] += (pitch / lines) ** rng.uniform(0, 2)
    waves = spectrum * rng.standard_normal(2 * rate + 2).view(complex)
    low = hertz < _between(rng, 200, 2000)
    # Steady noise swells by chance every few hours. The model must have heard that more often.
    swells = np.exp(rng.normal(0, rng.uniform(0, 0.3), (2, 17)))
    gains = (np.interp(np.linspace(0, 16, 2 * rate), np.arange(17), own) for own in swells)
    loop = next(gains) * np.fft.irfft(waves * low) + next(gains) * np.fft.irfft(waves * ~low)
    return np.resize((loop / loop.std()).astype(np.float32), size)


class Streams(Sequence[Arrays]):
    """Blocks of `STEPS` steps, with samples as `"inputs"` and a `Spotter`'s `"targets"`.

    For validation, they have each clip once, at its own level, and are always the same. For
    training, there are `count` of them, which follow from `seed` and `epoch`.
    """

    seed = epoch = 0

    def __init__(self, clips: Clips, count: int | None = None) -> None:
        self.clips, self.training, self.hop = clips, count is not None, hop_at(clips.rate)
        labels, rows = clips.rows[:, 0], np.random.default_rng(0).permutation(clips.rows)
        self._classes = [clips.rows[labels == label] for label in np.unique(labels)]
        # With a second for each gap, and for the clip that passes 34 s, a stream's clips all fit.
        room = np.cumsum(rows[:, 4] - rows[:, 1] + clips.rate) // (34 * clips.rate)
        self._validation = np.split(rows, np.flatnonzero(np.diff(room)) + 1)
        self.block_sizes = [STEPS] * (count or len(self._validation))

    def __len__(self) -> int:
        return len(self.block_sizes)

    def _plain(self, rng: np.random.Generator, index: int) -> Iterator[tuple[Any, ...]]:
        """Yield the gap in seconds, the samples, the class and the word's place of each clip."""
        for label, first, start, end, last in self._validation[index]:
            x = self.clips.read(first, last)
            yield rng.uniform(0.1, 1), x, label, start - first, end - first

    def _varied(self, rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
        """Likewise without end, for clips at random, with another speed, tone and level."""
        level, spread, haste = _between(rng, 0.003, 0.2), _between(rng, 1, 10), rng.random() ** 2
        rows, others = self._classes[0], self._classes[0][0, 0] == NO_WORD
        while True:
            if rng.random() < 0.9:  # or else the word is repeated
                pick = rng.integers(len(self._classes))
                rows = self._classes[0 if others and rng.random() < 0.3 else pick]
            label, first, start, end, last = rows[rng.integers(len(rows))].tolist()
            if rng.random() < 0.2 + haste / 2:  # most of the silence around the word is cut off
                first = start - int((start - first) * rng.random() ** 4)
                last = end + int((last - end) * rng.random() ** 4)
            x, speed = self.clips.read(first, last), 1.0
            if rng.random() < 0.5:
                speed = _between(rng, 0.87, 1.15)
                x = np.interp(np.arange(0, len(x), speed), np.arange(len(x)), x)
                x[1:] += rng.uniform(-0.7, 0.7) * x[:-1]
            start, end = int((start - first) / speed), int((end - first) / speed) + 1
            wanted = np.clip(level * _between(rng, 1 / spread, spread), 0.001, 0.3)
            if label == NO_WORD:  # the gain of a faint background would magnify its offset
                x -= x.mean()
            x *= wanted / (_rms(x[start:end]) or wanted)
            gap = _between(rng, 1, 12) if rng.random() < 0.06 else _between(rng, 0.04, 1)
            yield 0 if rng.random() < haste else gap, x, label, start, end

    def _joined(self, clips: Iterable[tuple[Any, ...]]) -> tuple[np.ndarray, ...]:
        """Return the samples, the targets, and each step's level of speech, which is 0 in gaps."""
        samples, at, hop = np.zeros(STEPS * self.hop, np.float32), 0, self.hop
        targets, levels = np.full(STEPS, NO_WORD), np.zeros(STEPS)
        for gap, x, label, start, end in clips:
            if (at := at + int(gap * self.clips.rate)) + len(x) > (STEPS - 3 * LATENCY) * hop:
                break
            samples[at : at + len(x)] = x
            levels[at // hop : (at + len(x)) // hop + 1] = _rms(x[start:end])
            if label != NO_WORD:
                first, last = (round((at + sample) / hop) + LATENCY for sample in (start, end))
                targets[first:last] = BEGUN
                targets[last - np.clip((last - first) // 2, 1, LATENCY) : last] = label
            at += len(x)
        return samples.reshape(STEPS, hop), targets, levels

    def __getitem__(self, index: Any) -> Any:
        index, training = range(len(self))[index], self.training
        rng = np.random.default_rng([self.seed, self.epoch, index, training])
        clips = self._varied(rng) if training else self._plain(rng, index)
        samples, targets, levels = self._joined([] if training and rng.random() < 0.06 else clips)
        end = 0
        while (start := end) < STEPS:  # stretches, each with its own noise or with none
            end += int(_between(rng, 5, 1500))
            part, speech = samples[start:end], levels[start:end]
            if rng.random() < 0.2:
                continue
            noise = _noise(rng, part.size, self.clips.rate).reshape(part.shape)
            if not speech.any() or (training and rng.random() < 0.15):
                part += _between(rng, 1e-4, 0.5) * noise * (speech == 0)[:, None]
            else:
                ratio = _between(rng, 0.01, 1 if training else 0.3)  # to the quietest word
                part += ratio * speech[speech > 0].min() * noise
        return {"inputs": samples.clip(-1, 1), "targets": targets}
