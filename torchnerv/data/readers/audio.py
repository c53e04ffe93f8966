"""The recordings of a manifest, as Kaldi's log mel filterbanks."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from torchnerv.data.readers.cache import prepared, progress
from torchnerv.data.readers.files import Paths, expand
from torchnerv.data.readers.labels import LabelReader
from torchnerv.data.readers.manifest import Recording, read_manifest
from torchnerv.data.readers.table import Arrays, Table
from torchnerv.errors import UserError
from torchnerv.nn.arguments import positive
from torchnerv.utils import extras

_FULL_SCALE = 32768  # Kaldi works on 16-bit values
_SAMPLES_AT_ONCE = 2**20


def filterbanks(file: Path, num_bins: int) -> tuple[np.ndarray, int]:
    """A frame of 25 ms every 10 ms, without dither, and the sample rate. Channels are averaged."""
    soundfile, kaldi = (
        extras.require(name, "audio") for name in ("soundfile", "kaldi_native_fbank")
    )
    try:
        with soundfile.SoundFile(file) as sound:
            options, rate = kaldi.FbankOptions(), sound.samplerate
            options.frame_opts.samp_freq, options.frame_opts.dither = rate, 0
            options.mel_opts.num_bins = num_bins
            if rate < 4000:
                raise UserError(f"{file} is sampled at {rate} Hz, and speech needs 4,000 or more")
            bank = kaldi.OnlineFbank(options)
            while len(samples := sound.read(_SAMPLES_AT_ONCE, "float32", always_2d=True)):
                bank.accept_waveform(rate, samples.mean(1) * _FULL_SCALE)
    except soundfile.SoundFileError as error:
        raise UserError(f"{file} cannot be read as audio: {error}") from error
    bank.input_finished()
    frames = [bank.get_frame(i) for i in range(bank.num_frames_ready)]
    return np.array(frames, "<f4").reshape(-1, num_bins), rate


def manifest_labels(recordings: list[Recording], path: Paths, field: str) -> LabelReader:
    if not (labels := {r.key: r.label for r in recordings if r.label}):
        raise UserError(f"{path} has no labels: it needs a column `label`")
    reader = LabelReader(labels, field, source=str(path))
    reader.files = expand(path)
    return reader


class AudioReader(Table):
    """Filterbanks, computed once and cached. A key is a recording's path as the manifest has it.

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
        if not 3 <= num_bins <= 512:
            raise UserError(f"num_bins must be from 3 to 512, got {num_bins}")
        self._recordings = recordings = read_manifest(path, encoding)
        self._path = path
        audio, keys = [r.file for r in recordings], [r.key for r in recordings]
        super().__init__(path, keys, [], [*expand(path), *audio])
        index, folder = prepared("fbank", num_bins, audio, self._prepare)
        self.block_sizes, self.sample_rate = index["rows"], int(index["rate"])
        self._starts, self._features = np.cumsum(index["rows"]) - index["rows"], folder / "features"
        self.splits: dict[str, list[int]] = {}
        for position, recording in enumerate(recordings):
            if recording.split:
                self.splits.setdefault(recording.split, []).append(position)

    def labels(self, field: str = "targets") -> LabelReader:
        """The manifest's labels. A row whose label is empty has none."""
        return manifest_labels(self._recordings, self._path, field)

    def _prepare(self, folder: Path) -> dict[str, Any]:
        files, rows, first_rate = [r.file for r in self._recordings], list[int](), None
        workers = min(16, os.cpu_count() or 1)
        with ThreadPoolExecutor(workers) as pool, (folder / "features").open("wb") as output:
            groups = (files[i : i + 2 * workers] for i in range(0, len(files), 2 * workers))
            results = chain.from_iterable(
                pool.map(filterbanks, group, [self.num_bins] * len(group)) for group in groups
            )
            for features, rate in progress(results, "Filterbanks", len(files)):
                if rate != (first_rate := first_rate or rate):
                    raise UserError(
                        f"{files[len(rows)]} is sampled at {rate} Hz, but {files[0]} at "
                        f"{first_rate}: resample them to one rate"
                    )
                output.write(features.tobytes())
                rows.append(len(features))
        return {"rows": np.array(rows, np.int64), "rate": first_rate}

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        offset = 4 * self.num_bins * int(self._starts[index] + start)
        values = np.fromfile(self._features, "<f4", (stop - start) * self.num_bins, offset=offset)
        return {self.field: values.reshape(-1, self.num_bins)}
