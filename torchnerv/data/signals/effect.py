"""Aligned pairs of recordings as training and validation batches."""

import os
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchnerv.data.buffers.base import Device
from torchnerv.data.buffers.modules import BufferDataModule
from torchnerv.data.buffers.sequence import SequenceBuffer
from torchnerv.data.signals.delay import MAX_SECONDS, arrival, delays
from torchnerv.data.signals.pairs import Listed, header_of, listed_pairs, read_mono
from torchnerv.errors import UserError
from torchnerv.utils.arguments import at_least, positive

MAX_SAMPLES = 2**29  # of all inputs together, and of all targets
_SHORTEST = 256  # samples of a pair


class Pair(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray
    knobs: list[float]

    def cut(self, start: int, stop: int | None = None) -> "Pair":
        return Pair(self.inputs[start:stop], self.targets[start:stop], self.knobs)


class Pieces(Sequence[dict[str, np.ndarray]]):
    """A reader of `rows` samples from every `hop`, each with a warm-up's samples before it."""

    def __init__(self, pairs: list[Pair], warm_up: int, rows: int, hop: int, checksum: int) -> None:
        starts = ((pair, i) for pair in pairs for i in range(0, len(pair.inputs) - warm_up, hop))
        self._pieces = [pair.cut(start, start + warm_up + rows) for pair, start in starts]
        self.block_sizes, self.fingerprint = [len(p.inputs) for p in self._pieces], checksum

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, index: Any) -> Any:
        x, y, knobs = self._pieces[index]
        inputs = np.column_stack([x, np.full((len(x), len(knobs)), knobs, np.float32)])
        return {"inputs": inputs, "targets": y[:, None]}


def _last_share(x: np.ndarray, share: float) -> int:
    """Return where the last share of the sound begins. Silence, as at the end, does not count."""
    peaks = np.ptp(x[: len(x) // 64 * 64].reshape(-1, 64), axis=1)
    sounding = np.flatnonzero(peaks >= 0.1 * peaks.mean())
    return 64 * int(sounding[int(len(sounding) * (1 - share))]) if share < 1 else 0


def _shared_rate(listed: list[Listed], rate: int | None) -> int:
    """Return the recordings' one rate. Their headers tell at once if they are too long."""
    rate = rate or header_of(listed[0].path, None)[2]
    total = sum(max(header_of(file, rate)[0] for file in (one.path, one.target)) for one in listed)
    if total > MAX_SAMPLES:
        raise UserError(f"the recordings have {total:,} samples: use at most {MAX_SAMPLES:,}")
    return rate


class EffectDataModule(BufferDataModule):
    """Reads an effect's input and output, removes the delay, and keeps the end for validation.

    Args:
        path, target: Two recordings. Or `path` is a CSV manifest in that `encoding`, with those
            two columns, any `split`, and columns of numbers for knobs.
        knobs: The manifest's columns that are knobs, by default all with numbers.
        delay: The samples by which the targets lag, or a list for the pairs. None finds them.
        warm_up: The samples after each reset that are not scored. None is 50 ms.
        val_fraction: The share of each pair's sound for validation, unless a manifest has `val`
            rows. 1 leaves no training.
        batch_size, chunk_size, seed, buffer_device: As for `SequenceBufferDataModule`.
        sample_rate: The one that the recordings must have.
        stored: A `state_dict`, whose delays are taken if the recordings are still its own.
        guess: Gives a trained model's `[1, samples]` for the knobs' values and inputs of
            `[samples]`. Other recordings are then aligned with that model.

    Attributes:
        pairs: The aligned recordings under `"train"` and `"val"`.
        notes: What is doubtful about them.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        target: str | os.PathLike[str] | None = None,
        knobs: Sequence[str] | None = None,
        delay: int | list[int] | None = None,
        warm_up: int | None = None,
        val_fraction: float = 0.1,
        batch_size: int = 16,
        chunk_size: int = 512,
        encoding: str = "utf-8",
        seed: int | None = None,
        buffer_device: Device = "auto",
        sample_rate: int | None = None,
        stored: dict[str, Any] | None = None,
        guess: Callable[[list[float], Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(buffer_device)
        self.batch_size, self.seed = positive("data.batch_size", batch_size), seed
        self.chunk_size = at_least(2, "data.chunk_size", chunk_size)
        if not isinstance(val_fraction, int | float) or not 0 < val_fraction <= 1:
            raise UserError(f"data.val_fraction must be over 0 and at most 1, got {val_fraction!r}")
        if target is None:
            listed = list(listed_pairs(Path(path), encoding, knobs))
        else:
            listed = [Listed(Path(path), Path(target), {})]
        if not (listed := [one for one in listed if one.split != "test" or val_fraction == 1]):
            raise UserError(f"{path} has only test rows")
        self.knobs, self.notes = list(listed[0].knobs), list[str]()
        self.first_file, self.sample_rate = listed[0].path, _shared_rate(listed, sample_rate)
        pairs, self._checksum = [self._read(one) for one in listed], 0
        for part in (part for pair in pairs for part in pair):
            self._checksum = zlib.crc32(np.asarray(part).data, self._checksum)
        default = max(1, self.sample_rate // 20)
        self.warm_up = positive("data.warm_up", default if warm_up is None else warm_up)
        if delay is None and stored and stored["recordings"] == self._checksum:
            delay = stored["delays"]
        delay = self._find_delays(listed, pairs, guess) if delay is None else delay
        self.delays = delay if isinstance(delay, list) else [delay] * len(pairs)
        if len(self.delays) != len(pairs) or any(type(lag) is not int for lag in self.delays):
            raise UserError(f"data.delay must be a whole number of samples, or {len(pairs)} such")
        self.pairs: dict[str, list[Pair]] = {"train": [], "val": []}
        self.held_out = all(one.split != "val" for one in listed)
        for one, (x, y, values), lag in zip(listed, pairs, self.delays, strict=True):
            x, y = x[max(0, -lag) :], y[max(0, lag) :]
            pair = Pair(x, y, values).cut(0, length := min(len(x), len(y)))
            if length < (least := self.warm_up + _SHORTEST):
                raise UserError(
                    f"{one.path} and {one.target} share {length:,} samples at a delay of {lag:,}, "
                    f"and need {least:,}: use longer recordings, or lower data.warm_up"
                )
            whole = 0 if one.split == "val" else length
            split = _last_share(pair.inputs, val_fraction) if self.held_out else whole
            self.pairs["train"] += [pair.cut(0, split)] if split > self.warm_up else []
            self.pairs["val"] += [pair.cut(max(0, split - self.warm_up))] if split < length else []
        for stage, parts in self.pairs.items():
            sounding = (np.ptp(x) and np.ptp(y[self.warm_up :]) for x, y, _ in parts)
            if parts and not any(sounding):
                raise UserError(f"the input or the target is silent in the {stage} set")

    def _read(self, one: Listed) -> Pair:
        x, y = read_mono(one.path, self.notes), read_mono(one.target, self.notes)
        if (shorter := min(len(x), len(y))) < _SHORTEST:
            raise UserError(f"{one.path} and {one.target} share only {shorter} samples")
        if len(x) != len(y):
            self.notes.append(
                f"{one.path} and {one.target} differ in length, with {len(x):,} and "
                f"{len(y):,} samples. Only the part that they share is used"
            )
        return Pair(x, y, list(one.knobs.values()))

    def _find_delays(self, listed: list[Listed], pairs: list[Pair], guess: Any) -> list[int]:
        found = [arrival(x, y, self.sample_rate) for x, y, _ in pairs]
        if unlike := [one for one, own in zip(listed, found, strict=True) if own.clarity < 1]:
            raise UserError(
                f"{unlike[0].target} does not follow {unlike[0].path} at any delay of up to "
                f"{MAX_SECONDS} s: is it another take, or only noise? If not, set data.delay"
            )
        if guess is None:
            return delays(found, self.sample_rate)
        return [arrival(x, y, self.sample_rate, partial(guess, own)).peak for x, y, own in pairs]

    def pieces(self, stage: str, lanes: int = 1) -> Pieces:
        """Return a stage's reader. Pieces of short training data overlap, to fill the lanes."""
        total = sum(len(pair.inputs) for pair in self.pairs[stage])
        rows = hop = 20 * self.warm_up * (1 if stage == "train" else 4)
        if stage == "train":
            hop = max(1, min(rows, total // (8 * lanes)))
        identity = zlib.crc32(repr((self.delays, self.warm_up, total)).encode(), self._checksum)
        return Pieces(self.pairs[stage], self.warm_up, rows, hop, identity)

    def _buffer(self, stage: str, **options: Any) -> SequenceBuffer | None:
        if not self.pairs.get(stage):
            return None
        pieces = self.pieces(stage, self.batch_size * options.get("world_size", 1))
        # Validation keeps nothing for a backward pass, so it can take longer chunks.
        options["chunk_size"] = self.chunk_size * (1 if stage == "train" else 8)
        options["batch_size"] = min(self.batch_size, len(pieces))
        return SequenceBuffer(pieces, warm_up=self.warm_up, seed=self.seed, **options)

    def _split_identity(self) -> dict[str, Any]:
        identity = {"recordings": self._checksum, "validation": self.pieces("val").fingerprint}
        return identity | {"delays": self.delays}
