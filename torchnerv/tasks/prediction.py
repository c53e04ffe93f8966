"""A speech model's outputs for whole utterances, as a Kaldi archive, a NumPy array or CSV."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import repeat, tee
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnerv.data.readers.kaldi import write_archive
from torchnerv.data.readers.table import Table
from torchnerv.data.speech.batching import Batching
from torchnerv.tasks import row_files
from torchnerv.tasks.calling import Caller
from torchnerv.tasks.row_outputs import Call
from torchnerv.utils.spreadsheet import csv_rows

_WAITING_FRAMES = 2**14

Utterances = Iterable[tuple[str, int, Iterable[Tensor]]]
"""Each key, its frames, and a row for each of those in parts: an hour's would not fit at once."""


class _Rows:
    """Takes any number of rows from a stream of tensors."""

    def __init__(self, tensors: Iterator[Tensor]) -> None:
        self._tensors, self._waiting = tensors, torch.empty(0)

    def take(self, count: int) -> Iterator[Tensor]:
        while count:
            rows = self._waiting if len(self._waiting) else next(self._tensors)
            part, self._waiting = rows[:count], rows[count:]
            count -= len(part)
            yield part


class Predictor:
    """Runs a model on utterances as training did. `finish` gets its outputs on the device."""

    def __init__(
        self,
        model: nn.Module,
        batching: Batching,
        device: torch.device,
        finish: Callable[[Tensor], Tensor],
        call: Call | None = None,
    ) -> None:
        self._call = call or Caller(model)
        self._model, self._batching, self._finish = model.eval().to(device), batching, finish
        self._options: dict[str, Any] = {
            "shuffle": False,
            "device": device,
            "rank": 0,
            "world_size": 1,
        }

    @torch.no_grad()
    def _run(self, features: Table, **sizes: int) -> Iterator[Tensor]:
        state = None
        for batch in replace(self._batching, **sizes).buffer(features, **self._options):
            outputs, state = self._call(self._model, batch, state)
            yield self._finish(outputs).cpu()

    def _in_rows(self, features: Table) -> Iterator[_Rows]:
        rows = _Rows(self._run(features, buffer_size=16 * self._batching.batch_size))
        return repeat(rows, len(features))

    def _in_lanes(self, features: Table) -> Iterator[_Rows]:
        """A lane for each of a few utterances. The later ones' outputs wait for the first."""
        start, sizes = 0, features.block_sizes
        while start < len(sizes):
            longest = np.maximum.accumulate(sizes[start : start + self._batching.batch_size])
            count = max(1, int((longest * np.arange(1, len(longest) + 1) <= _WAITING_FRAMES).sum()))
            group, start = features[start : start + count], start + count
            lanes = np.cumsum(group.block_sizes > 0) - 1  # an empty utterance gets none
            for lane, chunks in zip(
                lanes, tee(self._run(group, batch_size=count), count), strict=True
            ):
                yield _Rows(map(itemgetter((slice(None), int(lane))), chunks))

    def __call__(self, features: Table) -> Utterances:
        """On the host and in the table's order. Use each utterance's parts in turn."""
        sources = self._in_lanes(features) if self._batching.chunk_size else self._in_rows(features)
        for key, frames, rows in zip(
            features.keys, features.block_sizes.tolist(), sources, strict=True
        ):
            deque(rows.take(self._batching.label_delay if frames else 0), maxlen=0)
            yield key, frames, rows.take(frames)


def write_matrices(path: Path, scores: Utterances, width: int) -> None:
    def matrices() -> Iterator[tuple[str, np.ndarray]]:
        for key, frames, parts in scores:
            matrix, at = np.empty((frames, width), np.float32), 0
            for part in parts:
                matrix[at : (at := at + len(part))] = part.numpy()
            yield key, matrix

    write_archive(path, matrices())


def write_labels(
    path: Path, scores: Utterances, classes: list[str] | None, per_frame: bool
) -> None:
    """Write rows of `key,label` or `key,frame,label`, in a file that appears whole or not at all.

    Where the scores are NaN, the label is empty.
    """
    names = dict(enumerate(classes or ())) | {-1: ""}

    def labels(rows: Tensor) -> list[str | int]:
        best = rows.argmax(1).masked_fill(rows.isnan().any(1), -1)
        return [names.get(label, label) for label in best.tolist()]

    with csv_rows(path) as writer:
        writer.writerow(["key", "frame", "label"] if per_frame else ["key", "label"])
        for key, frames, parts in scores:
            if per_frame:
                found = enumerate(label for part in parts for label in labels(part))
                writer.writerows((key, frame, label) for frame, label in found)
            else:
                total = sum((part.double().sum(0) for part in parts), torch.zeros(()))
                writer.writerow([key, labels(total[None])[0] if frames else ""])


def _values(outputs: Utterances, width: int, per_frame: bool) -> Iterator[tuple[str, int, Tensor]]:
    """Yield parts of the frames with their key and first frame, or each utterance's mean."""
    for key, frames, parts in outputs:
        if per_frame:
            start = 0
            for part in parts:
                yield key, start, part.float()
                start += len(part)
        else:
            total = sum((part.double().sum(0) for part in parts), torch.zeros(width))
            yield key, 0, (total / frames).float()[None]  # NaN for a recording without frames


def write_array(path: Path, outputs: Utterances, width: int, per_frame: bool) -> None:
    """Write one float32 array `[rows, width]`, with the utterances in their order."""
    row_files.write_npy(path, (rows for *_, rows in _values(outputs, width, per_frame)))


def write_values(path: Path, outputs: Utterances, width: int, per_frame: bool) -> None:
    """Write rows of `key,value` or `key,frame,value`. Several values are numbered from 0."""
    names = ["value"] if width == 1 else [f"value_{i}" for i in range(width)]
    with csv_rows(path) as writer:
        writer.writerow(["key", "frame", *names] if per_frame else ["key", *names])
        for key, start, rows in _values(outputs, width, per_frame):
            cells = rows.numpy().astype(str)
            cells[rows.isnan().numpy()] = ""
            for frame, row in enumerate(cells.tolist(), start):
                writer.writerow([key, frame, *row] if per_frame else [key, *row])
