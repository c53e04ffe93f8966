"""Tells what the entries of a tensor's index are, some of which may be changing numbers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnerv.autofuse.trial.numbers import Varying, has_tensor, value_of


def moves(entry: Any) -> bool:
    """Whether one entry of an index depends on a changing number."""
    if type(entry) is slice:
        return Varying in (type(entry.start), type(entry.stop), type(entry.step))
    return type(entry) is Varying or (type(entry) is list and Varying in map(type, entry))


def is_known_ahead(entry: Any) -> bool:
    """Whether one entry of an index moves in a way that gives the kernel frames."""
    return moves(entry) and not any(map(has_tensor, entry if type(entry) is list else [entry]))


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is ... or isinstance(entry, bool):
        return 0
    if isinstance(entry, Tensor):
        return entry.dim() if entry.dtype in (torch.bool, torch.uint8) else 1
    if isinstance(entry, np.ndarray | list) and not moves(entry):
        return np.ndim(entry) if np.asarray(entry).dtype == bool else 1
    return 1


def with_axes(entries: Sequence[Any], rank: int) -> Iterator[tuple[int, Any, int]]:
    """Yield the position of each entry of an index, the entry, and the first axis that it takes."""
    axis = 0
    for position, entry in enumerate(entries):
        yield position, entry, axis
        axis += rank - sum(map(_axes_taken, entries)) if entry is ... else _axes_taken(entry)


def is_all(entry: Any) -> bool:
    return entry is ... or (
        type(entry) is slice and entry.start is entry.stop is entry.step is None
    )


def is_integer(entry: Any) -> bool:
    return isinstance(entry, int | np.integer) and not isinstance(entry, bool)


def is_basic(entry: Any) -> bool:
    """Whether one entry of an index gives a view."""
    return type(value_of(entry)) in (int, slice, type(...), type(None))
