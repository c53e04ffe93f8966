"""Finds the split of the user's DataModule that has every row of a file named on the command line.

A DataModule that was written for training usually divides its file, and no one split has it all.
Nothing says which rows come from which file, so the splits are compared with training's.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from torchnerv.cli.overrides import Config
from torchnerv.cli.runs.stored.data import NAMES, SPLITS, StoredData
from torchnerv.data.buffers.base import Buffer
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.tasks.row_outputs import has_lanes
from torchnerv.utils.trees import tensors_of

# How much of each split is read for the comparison.
_MOST_ROWS, _MOST_BYTES = 2**17, 2**26


@dataclass(frozen=True)
class _Sample:
    """The first rows of a split.

    Attributes:
        rows: How often the inputs with each hash occur.
        whole: Whether those are all of its rows.
        size: The number of all its rows, if it is not whole and the loader tells.
        error: Why it cannot be read, if it cannot. Two such splits are alike only where they lack
            the same file, which is then not a typed one.
    """

    rows: Counter[int]
    whole: bool = False
    size: int | None = None
    error: Exception | str | None = None

    def covers(self, other: "_Sample") -> bool:
        return self == other or (other.whole and other.rows <= self.rows)


def _rows(data: StoredData) -> Iterator[bytes]:
    for batch in data:
        x: Tensor = tensors_of(batch["inputs"])[0].detach().cpu()
        if not data.by_rows and has_lanes(batch) and "lengths" in batch:
            x = x[torch.arange(len(x))[:, None] < torch.as_tensor(batch["lengths"]).cpu()]
        if x.numel():
            yield from map(bytes, x.flatten().view(torch.uint8).view(len(x), -1).numpy())


def _size(loader: Any) -> int | None:
    if isinstance(loader, Buffer):
        return loader._source.rows
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        return len(loader.sampler)  # type: ignore[arg-type]
    return None


def _sample(data: StoredData) -> _Sample:
    rows, size = Counter[int](), 0
    for number, row in enumerate(_rows(data)):
        if number == _MOST_ROWS or (size := size + len(row)) > _MOST_BYTES:
            return _Sample(rows, size=_size(data.loader))
        rows[hash(row)] += 1
    return _Sample(rows, whole=True)


def _samples(data: StoredData) -> dict[str, _Sample]:
    samples = {}
    with closing(data):
        for split in (*SPLITS, "train"):
            try:
                if data.open(split):
                    samples[split] = _sample(data)
            except FileNotFoundError as error:
                samples[split] = _Sample(Counter(), error=str(error))
            except Exception as error:  # such as a training set for which the file has no targets
                samples[split] = _Sample(Counter(), error=error)
    return {split: sample for split, sample in samples.items() if sample.rows or sample.error}


def _is_path(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_path, value))
    looks_so = isinstance(value, str) and re.search(r"[/\\]|\.[A-Za-z]\w*$", value)
    return bool(looks_so) or (isinstance(value, str) and os.path.lexists(value))


def typed_files(given: Config, prefix: str = "data") -> Iterator[str]:
    """Yield those of the typed keys that name files, each as `key=value`."""
    for key, value in given.items():
        if isinstance(value, dict):
            yield from typed_files(value, f"{prefix}.{key}")
        elif (key == "path" and value is not None) or _is_path(value):
            yield f"{prefix}.{key}={value}"


def _with_stored_files(section: Config, stored: Config) -> Config:
    """Return the section with training's files again, and its other keys as they were typed."""
    restored = {}
    for key, value in section.items():
        if isinstance(value, dict) and isinstance(stored.get(key), dict):
            restored[key] = _with_stored_files(value, stored[key])
        elif not any(typed_files({key: value})):
            restored[key] = value
        elif key in stored:
            restored[key] = stored[key]
    return restored


def split_with_every_row(
    checkpoint: Checkpoint, section: Config, trainer: Trainer, typed: str
) -> str:
    """Return the split that has all rows which the typed files bring to any split.

    A `predict_dataloader` of the user's is taken at its word, unless it is only another split.

    Args:
        checkpoint: The run's.
        section: Its data section, under the keys that were typed.
        trainer: Says on which device the batches are.
        typed: Names those files in the refusal.

    Raises:
        UserError: No split has them all.
    """
    new, old = _samples(StoredData(checkpoint, section, trainer)), {}
    before = _with_stored_files(section, checkpoint.section("data", trust=True))
    try:
        old = _samples(StoredData(checkpoint, before, trainer)) if before != section else {}
    except Exception:  # training's files are gone, so any split may have rows of the new ones
        old = {}
    changed = {split: sample for split, sample in new.items() if sample != old.get(split)} or new
    readable = [split for split in SPLITS if split in changed and not changed[split].error]
    for split in readable:
        sample = changed[split]
        own = split == "predict" and sample not in (changed.get("test"), changed.get("val"))
        if own or all(map(sample.covers, changed.values())):
            return split
    if not readable and (broken := next((s for s in SPLITS if s in changed), None)):
        return broken  # reading it again shows its error
    names = " and ".join(NAMES[split] for split in reversed(changed))
    part = f", or take one part with split={readable[0]}" if readable else ""
    raise UserError(
        f"{section['_target_']} has no set to predict on with every row of {typed}"
        f"{f', which it reads for {names}' if names else ''}: give it a predict_dataloader that "
        f"reads the whole file{part}"
    )
