"""A speech model's real outputs as CSV or NumPy files, for each frame or each utterance."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from torchnerv.tasks import row_files
from torchnerv.tasks.prediction import Utterances
from torchnerv.utils.spreadsheet import csv_rows


def _rows(outputs: Utterances, width: int, per_frame: bool) -> Iterator[tuple[str, int, Tensor]]:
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
    row_files.write_npy(path, (rows for *_, rows in _rows(outputs, width, per_frame)))


def write_values(path: Path, outputs: Utterances, width: int, per_frame: bool) -> None:
    """Write rows of `key,value` or `key,frame,value`. Several values are numbered from 0."""
    names = ["value"] if width == 1 else [f"value_{i}" for i in range(width)]
    with csv_rows(path) as writer:
        writer.writerow(["key", "frame", *names] if per_frame else ["key", *names])
        for key, start, rows in _rows(outputs, width, per_frame):
            cells = rows.numpy().astype(str)
            cells[rows.isnan().numpy()] = ""
            for frame, row in enumerate(cells.tolist(), start):
                writer.writerow([key, frame, *row] if per_frame else [key, *row])
