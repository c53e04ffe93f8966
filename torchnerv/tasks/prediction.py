"""A speech model's outputs for whole utterances, as a Kaldi archive or as labels in CSV."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchnerv.atomic import replacing
from torchnerv.data import ShuffleBuffer
from torchnerv.data.readers.kaldi import write_archive
from torchnerv.data.readers.table import Table

Utterances = Iterable[tuple[str, int, Iterable[Tensor]]]
"""Each key, its frames, and a row for each of those in parts: an hour's would not fit at once."""


def frame_outputs(
    model: Callable[[Tensor], Tensor],
    features: Table,
    context: tuple[int, int],
    device: torch.device,
    batch_size: int,
) -> Utterances:
    """The model's outputs, on the host and in the table's order. Use each utterance's in turn."""
    buffer = ShuffleBuffer(
        features,
        batch_size=batch_size,
        buffer_size=16 * batch_size,
        context={"inputs": context},
        shuffle=False,
        device=device,
        rank=0,
        world_size=1,
    )
    batches, waiting = (model(batch["inputs"]).cpu() for batch in buffer), torch.empty(0)

    def parts(frames: int) -> Iterator[Tensor]:
        nonlocal waiting
        while frames:
            rows = waiting if len(waiting) else next(batches)
            part, waiting = rows[:frames], rows[frames:]
            frames -= len(part)
            yield part

    for key, frames in zip(features.keys, features.block_sizes.tolist(), strict=True):
        yield key, frames, parts(frames)


def write_matrices(path: Path, scores: Utterances, width: int) -> None:
    def matrices() -> Iterator[tuple[str, np.ndarray]]:
        for key, frames, parts in scores:
            matrix, at = np.empty((frames, width), np.float32), 0
            for part in parts:
                matrix[at : (at := at + len(part))] = part.numpy()
            yield key, matrix

    write_archive(path, matrices())


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(
        r"[+-][\d.]+", cell
    )
    return f"'{cell}" if formula else cell


def write_labels(
    path: Path, scores: Utterances, classes: list[str] | None, per_frame: bool
) -> None:
    """Rows of `key,label` or `key,frame,label`, in a file that appears whole or not at all."""
    names = [_as_text(name) for name in classes or ()]

    def name(label: int) -> str | int:
        return names[label] if label < len(names) else label

    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(["key", "frame", "label"] if per_frame else ["key", "label"])
        for key, frames, parts in scores:
            cell = _as_text(key)
            if per_frame:
                labels = enumerate(label for part in parts for label in part.argmax(1).tolist())
                writer.writerows((cell, frame, name(label)) for frame, label in labels)
            else:
                total = sum((part.double().sum(0) for part in parts), torch.zeros(()))
                writer.writerow([cell, name(int(total.argmax())) if frames else ""])
