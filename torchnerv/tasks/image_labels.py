"""An image model's labels for files."""

import math
from pathlib import Path

import torch
from torch import nn

from torchnerv.data.readers.cache import progress
from torchnerv.data.readers.image_folder import decode
from torchnerv.data.readers.images import shape_of
from torchnerv.serialization.metadata import ImageFacts
from torchnerv.tasks.calling import Caller
from torchnerv.tasks.row_outputs import Call
from torchnerv.utils.spreadsheet import csv_rows


@torch.no_grad()
def write_image_labels(
    path: Path,
    model: nn.Module,
    files: list[str],
    facts: ImageFacts,
    batch_size: int,
    device: torch.device,
    call: Call | None = None,
) -> None:
    """Write a CSV file with a row of `path,label,probability` for each image file."""
    shape, call = shape_of(facts.shape[0], facts.shape[1:]), call or Caller(model)
    with csv_rows(path) as writer:
        writer.writerow(["path", "label", "probability"])
        for start in progress(range(0, len(files), batch_size), "Predicting", unit="batches"):
            batch = files[start : start + batch_size]
            images = torch.from_numpy(decode(batch, shape, deep=facts.deep))
            chances, labels = call(model, {"inputs": images.to(device)}, None)[0].softmax(1).max(1)
            for file, label, chance in zip(batch, labels.tolist(), chances.tolist(), strict=True):
                name = "" if math.isnan(chance) else facts.classes[label]
                writer.writerow([file, name, f"{chance:.4f}"])
