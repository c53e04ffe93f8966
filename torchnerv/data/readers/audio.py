"""The recordings of a manifest, as Kaldi's log mel filterbanks."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from torchnerv.data.readers.cache import prepared, progress
from torchnerv.data.readers.files import Paths
from torchnerv.data.readers.labels import LabelReader
from torchnerv.data.readers.manifest import manifest_files, read_manifest
from torchnerv.data.readers.recording import Recording, shared_audio
from torchnerv.data.readers.segments import Segment
from torchnerv.data.readers.sound import Sound
from torchnerv.data.readers.table import Arrays, Table
from torchnerv.errors import UserError
from torchnerv.nn.filterbank import FULL_SCALE, MAX_BINS, MIN_BINS, MIN_RATE, frame_sizes
from torchnerv.utils import extras
from torchnerv.utils.arguments import positive


def filterbanks(file: Path, num_bins: int, segment: Segment) -> tuple[np.ndarray, int]:
    """Return a frame of 25 ms every 10 ms of a segment, without dither, and the sample rate."""
    kaldi = extras.require("kaldi_native_fbank", "audio")
    with Sound.open(file) as sound:
        options, rate = kaldi.FbankOptions(), sound.rate
        options.frame_opts.samp_freq, options.frame_opts.dither = rate, 0
        options.mel_opts.num_bins = num_bins
        if rate < MIN_RATE:
            raise UserError(
                f"{file} is sampled at {rate} Hz, and speech needs {MIN_RATE:,} or more"
            )
        try:
            bank = kaldi.OnlineFbank(options)
        except ValueError as error:
            raise UserError(f"num_bins={num_bins} is too many at {rate} Hz ({error})") from error
        for samples in sound.samples(segment):
            bank.accept_waveform(rate, samples * FULL_SCALE)
    bank.input_finished()
    frames = [bank.get_frame(i) for i in range(bank.num_frames_ready)]
    return np.array(frames, "<f4").reshape(-1, num_bins), rate


def feature_definition(rate: int, num_bins: int) -> dict[str, int | str]:
    """Return all that a program needs to compute what `filterbanks` does, in numbers and words."""
    frame_size, hop = frame_sizes(rate)
    text = (
        "Kaldi's log mel filterbank without dither, as torchnerv.nn.Filterbank(sample_rate, "
        "num_bins) computes it. Average the channels, and multiply samples from -1 to 1 by "
        "sample_scale. Take each whole frame of frame_size samples, one every hop samples. "
        "Subtract its mean. Replace x[n] by x[n] - 0.97 x[n-1]. Multiply by "
        "(0.5 - 0.5 cos(2 pi n / (frame_size - 1)))^0.85. Pad with zeros to a power of two, and "
        "take the squared magnitudes of the unscaled DFT. Sum them under num_bins triangles of "
        "height 1, which are straight on the mel scale, 1127 ln(1 + Hz / 700), and whose "
        "num_bins + 2 corners are evenly spaced on it from 20 Hz to sample_rate / 2. Take the "
        "natural logarithm of each sum, or of 2^-23 if that is more."
    )
    sizes = {"num_bins": num_bins, "frame_size": frame_size, "hop": hop}
    return {"features": text, "sample_scale": FULL_SCALE, **sizes}


def manifest_labels(recordings: list[Recording], path: Paths, field: str) -> LabelReader:
    """Return the labels of the recordings that have one."""
    labels: dict[str, str] = {}
    for r in recordings:
        if r.label and labels.setdefault(r.key, r.label) != r.label:
            raise UserError(f"{r.where}: {r.key!r} has the label {labels[r.key]!r} already")
    if not labels:
        raise UserError(
            f"{path} has no labels: give it a column or field `label`, or set data.labels to a "
            "file of keys and labels, such as the text or utt2label of a wav.scp"
        )
    reader = LabelReader(labels, field, source=str(path))
    reader.files = manifest_files(path)
    return reader


def _require_distinct_keys(recordings: list[Recording]) -> None:
    for key, times in Counter(r.key for r in recordings).most_common(1):
        if times > 1:
            second = [r for r in recordings if r.key == key][1]
            raise UserError(f"{second.where}: the manifest has the key {key!r} {times} times")


class AudioReader(Table):
    """Reads the filterbanks of the recordings in a manifest, which are computed once and cached.

    A key is a recording's path as the manifest has it, with `@OFFSET` for a segment that starts
    after 0, or its id in a `wav.scp`.

    Args:
        path, encoding: As for `read_manifest`.
        field: The name of the blocks' one field.

    Attributes:
        sample_rate: Of all the recordings, which must agree.
        splits: The positions of the manifest's `"train"`, `"val"` and `"test"` rows, if it says.
    """

    def __init__(
        self, path: Paths, field: str = "inputs", *, num_bins: int = 40, encoding: str = "utf-8"
    ) -> None:
        self.field, self.num_bins = field, positive("num_bins", num_bins)
        if not MIN_BINS <= num_bins <= MAX_BINS:
            raise UserError(f"num_bins must be from {MIN_BINS} to {MAX_BINS}, got {num_bins}")
        self._recordings = recordings = read_manifest(path, encoding)
        self._path = path
        audio, keys = [r.file for r in recordings], [r.key for r in recordings]
        _require_distinct_keys(recordings)
        super().__init__(path, keys, [], [*manifest_files(path), *audio])
        settings = [num_bins, [r.segment for r in recordings]]
        index, folder = prepared("fbank", settings, audio, self._prepare)
        self._lease = index.lease
        self.block_sizes, self.sample_rate = index["rows"], int(index["rate"])
        self._starts, self._features = np.cumsum(index["rows"]) - index["rows"], folder / "features"
        self.splits: dict[str, list[int]] = {}
        for position, recording in enumerate(recordings):
            if recording.split:
                self.splits.setdefault(recording.split, []).append(position)

    @property
    def recordings(self) -> list[Recording]:
        """The manifest's row for each key."""
        return self._recordings

    def labels(self, field: str = "targets") -> LabelReader:
        """The manifest's labels. A row whose label is empty has none."""
        return manifest_labels(self._recordings, self._path, field)

    def shared_audio(self) -> dict[str, str]:
        """Return, for each key that overlaps much with an earlier one, the first such key."""
        return shared_audio(self._recordings)

    def _filterbanks(self, recording: Recording) -> tuple[np.ndarray, int]:
        try:
            return filterbanks(recording.file, self.num_bins, recording.segment)
        except UserError as error:
            raise UserError(f"{recording.where}: {error}") from error

    def _prepare(self, folder: Path) -> dict[str, Any]:
        listed, rows, first_rate = self._recordings, list[int](), None
        workers = min(16, os.cpu_count() or 1)
        with ThreadPoolExecutor(workers) as pool, (folder / "features").open("wb") as output:
            groups = (listed[i : i + 2 * workers] for i in range(0, len(listed), 2 * workers))
            results = chain.from_iterable(pool.map(self._filterbanks, group) for group in groups)
            for features, rate in progress(results, "Filterbanks", len(listed)):
                if rate != (first_rate := first_rate or rate):
                    odd = listed[len(rows)]
                    raise UserError(
                        f"{odd.where}: {odd.file} is sampled at {rate} Hz, but {listed[0].file} at "
                        f"{first_rate}: resample them to one rate"
                    )
                output.write(features.tobytes())
                rows.append(len(features))
        return {"rows": np.array(rows, np.int64), "rate": first_rate}

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        offset = 4 * self.num_bins * int(self._starts[index] + start)
        values = np.fromfile(self._features, "<f4", (stop - start) * self.num_bins, offset=offset)
        return {self.field: values.reshape(-1, self.num_bins)}
