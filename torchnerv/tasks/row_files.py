"""Rows of outputs as a NumPy file or a CSV file, written as they come."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from torchnerv.errors import UserError
from torchnerv.serialization.torch_losses import torch_class
from torchnerv.utils.atomic import replacing
from torchnerv.utils.spreadsheet import csv_rows

Scores = Literal["values", "classes", "binary_logits", "binary_probabilities"]
"""What outputs stand for: themselves, logits over the last axis, or one yes or no each."""

_LOSSES: dict[Scores, tuple[type, ...]] = {
    "classes": (type(None), nn.CrossEntropyLoss, nn.NLLLoss, nn.KLDivLoss, nn.MultiMarginLoss),
    "binary_logits": (nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss),
    "binary_probabilities": (nn.BCELoss,),
    "values": (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.PoissonNLLLoss),
}


def scores_for(loss: Any) -> Scores | None:
    """Return what the outputs are that a task's loss takes, or None for an unknown loss."""
    kind = torch_class(loss) or type(loss)
    return next((scores for scores, kinds in _LOSSES.items() if issubclass(kind, kinds)), None)


def _alike(parts: Iterable[Tensor]) -> Iterator[Tensor]:
    """Pass on parts whose rows have one shape, in 32 bits or more, and count rows that overflow."""
    shape, broken = None, 0
    for part in parts:
        if (shape := part.shape[1:] if shape is None else shape) != part.shape[1:]:
            raise UserError(
                f"one row's outputs are {list(shape)} and another's {list(part.shape[1:])}, which "
                "do not fit one file: give padded sequences time first, with their `lengths`"
            )
        broken += int(part.isnan().reshape(len(part), -1).any(1).sum())
        yield part.float() if part.dtype in (torch.float16, torch.bfloat16) else part
    if broken:
        warnings.warn(f"{broken:,} rows have outputs that are NaN", stacklevel=2)


def write_npy(path: Path, parts: Iterable[Tensor]) -> int:
    """Write one array, which never has to fit in memory, and return its number of rows.

    Args:
        path: The file, which appears whole or not at all.
        parts: At least one tensor of `[rows, ...]`.
    """
    rows, header = 0, dict[str, Any]()
    with replacing(path) as partial, partial.open("wb") as stream:
        for part in _alike(parts):
            array = part.contiguous().numpy()
            if not header:
                header = dict(np.lib.format.header_data_from_array_1_0(array))
                np.lib.format.write_array_header_1_0(stream, header)
            stream.write(array.tobytes())
            rows += len(array)
        stream.seek(0)  # NumPy pads a header, so that the first axis can grow in place
        header["shape"] = (rows, *header["shape"][1:])
        np.lib.format.write_array_header_1_0(stream, header)
    return rows


def _columns(outputs: Tensor, scores: Scores) -> dict[str, np.ndarray]:
    """Return the cells of each kind of column as text, `[rows, columns]`."""
    if scores == "values":
        found = {"value": outputs}
    elif scores == "classes":
        if outputs.dim() < 2 or outputs.shape[-1] < 2:
            raise UserError(
                "the model has one output, so there is no class to choose: set columns=values"
            )
        chances, labels = outputs.softmax(-1).max(-1)
        found = {"label": labels, "probability": chances}
    else:
        yes = outputs.sigmoid() if scores == "binary_logits" else outputs
        found = {"label": (yes > 0.5).long(), "probability": yes.maximum(1 - yes)}
    cells = {name: x.reshape(len(outputs), -1).numpy().astype(str) for name, x in found.items()}
    if "label" in cells:
        cells["label"][cells["probability"] == "nan"] = ""
    return cells


def write_csv(path: Path, parts: Iterable[Tensor], scores: Scores) -> int:
    """Write `label,probability` or `value` for each row, and return the number of rows.

    A row with several has numbered columns, from `label_0` or `value_0` on.

    Args:
        path: The file, which appears whole or not at all.
        parts: Tensors of `[rows, ...]`.
        scores: What they stand for.
    """
    rows = 0
    with csv_rows(path) as writer:
        for part in _alike(parts):
            cells = _columns(part, scores)
            table = np.stack([*cells.values()], -1)
            if not rows:
                ends = [f"_{i}" for i in range(table.shape[1])] if table.shape[1] > 1 else [""]
                writer.writerow(name + end for end in ends for name in cells)
            writer.writerows(table.reshape(len(part), -1).tolist())
            rows += len(part)
    return rows
