"""A map-style dataset as a reader."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from torchnerv.errors import UserError
from torchnerv.utils.arguments import positive


class DatasetReader(Sequence[dict[str, Any]]):
    """Takes each item of a map-style dataset as one row, as a `DataLoader` does.

    Random transforms are drawn anew in each epoch, and the dataset may change between epochs.

    Args:
        dataset: Has `len()` and `dataset[i]`. An item is a dict of tensors, arrays or numbers, or a
            tuple of them, or one alone. Each has the same shape in all items.
        names: For the parts of an item that is no dict.
        block_rows: Neighbouring items that are read together, and so come into the same fill.

    Example:
        >>> from torchnerv.data import ShuffleBuffer
        >>> items = [(np.zeros((24, 5)), 1)] * 100
        >>> buffer = ShuffleBuffer(DatasetReader(items), batch_size=8, buffer_size=64)
        >>> next(iter(buffer))["inputs"].shape
        torch.Size([8, 24, 5])
    """

    def __init__(
        self, dataset: Any, names: Sequence[str] = ("inputs", "targets"), block_rows: int = 16
    ) -> None:
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset) or not indexed:
            raise UserError(
                f"DatasetReader needs len() and [], which a {type(dataset).__name__} lacks"
            )
        self.dataset, self.names = dataset, (names,) if isinstance(names, str) else tuple(names)
        self._starts = range(0, len(dataset), positive("block_rows", block_rows))

    @property
    def block_rows(self) -> int:
        return self._starts.step

    @property
    def block_sizes(self) -> np.ndarray:
        """The rows of each block. A buffer asks before an epoch, and the blocks then stay so."""
        self._starts = range(0, len(self.dataset), self.block_rows)
        return np.diff([*self._starts, self._starts.stop])

    def __len__(self) -> int:
        return len(self._starts)

    def _named(self, item: Any) -> dict[str, Any]:
        if isinstance(item, Mapping):
            return dict(item)
        parts = item if isinstance(item, tuple | list) else (item,)
        if len(parts) > len(self.names):
            raise UserError(f"an item has {len(parts)} parts: give DatasetReader as many `names`")
        return dict(zip(self.names, parts, strict=False))

    def __getitem__(self, index: Any) -> Any:
        start = self._starts[index]
        return self.items(start, min(start + self.block_rows, self._starts.stop))

    def items(self, start: int, stop: int) -> dict[str, Any]:
        """Return the items from number `start` to `stop` as the rows of a block."""
        numbers = range(start, stop)
        items = [
            {name: _copied(value) for name, value in self._named(self.dataset[number]).items()}
            for number in numbers
        ]
        try:
            if any(item.keys() != items[0].keys() for item in items):
                raise ValueError("they have different fields")
            return {name: _stacked([item[name] for item in items]) for name in items[0]}
        except (RuntimeError, TypeError, ValueError) as error:
            raise UserError(
                f"items {numbers[0]} to {numbers[-1]} cannot be rows of one batch: {error}"
            ) from error


def _copied(value: Any) -> Any:
    """A dataset may refill the same array for its next item."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, np.ndarray | list) else value


def _stacked(values: list[Any]) -> Any:
    # Of lists, torch would make a list of columns.
    return default_collate([np.asarray(v) if isinstance(v, list | tuple) else v for v in values])
