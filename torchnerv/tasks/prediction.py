"""A speech model's outputs for whole utterances, and labels from them as CSV."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from torchnerv.atomic import replacing
from torchnerv.data import ShuffleBuffer
from torchnerv.data.readers.table import Table

Outputs = Iterable[tuple[str, Tensor]]


@torch.no_grad()
def frame_outputs(
    model: nn.Module,
    features: Table,
    context: tuple[int, int],
    device: torch.device,
    batch_size: int,
) -> Iterator[tuple[str, Tensor]]:
    """Each key with the model's outputs `[frames, outputs]`, on the host, in the table's order."""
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
    batches = iter(buffer)
    waiting = model(next(batches)["inputs"]).cpu()
    for key, frames in zip(features.keys, features.block_sizes.tolist(), strict=True):
        parts, rows = [waiting], len(waiting)
        while rows < frames:
            parts.append(model(next(batches)["inputs"]).cpu())
            rows += len(parts[-1])
        waiting = torch.cat(parts) if len(parts) > 1 else waiting
        yield key, waiting[:frames]
        waiting = waiting[frames:]


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(
        r"[+-][\d.]+", cell
    )
    return f"'{cell}" if formula else cell


def write_labels(path: Path, scores: Outputs, classes: list[str] | None, per_frame: bool) -> None:
    """Rows of `key,label` or `key,frame,label`, in a file that appears whole or not at all."""
    names = [_as_text(name) for name in classes or ()]

    def name(label: int) -> str | int:
        return names[label] if label < len(names) else label

    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(["key", "frame", "label"] if per_frame else ["key", "label"])
        for key, rows in scores:
            cell = _as_text(key)
            if per_frame:
                labels = enumerate(rows.argmax(1).tolist())
                writer.writerows((cell, frame, name(label)) for frame, label in labels)
            else:
                writer.writerow(
                    [cell, name(int(rows.double().sum(0).argmax())) if len(rows) else ""]
                )
