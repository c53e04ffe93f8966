"""Look-ahead for a model that reads only the past."""

from functools import cached_property

import numpy as np

from torchnerv.data.readers.table import Arrays, Table


class DelayedLabels(Table):
    """Gives each frame's labels `delay` frames late.

    The last of the `"inputs"` is repeated that often, so that every frame keeps its label, and
    `"mask"` is false for the first steps, which have none.
    """

    def __init__(self, table: Table, delay: int) -> None:
        sizes = table.block_sizes + delay * (table.block_sizes > 0)
        super().__init__(table.source, table.keys, sizes, table.files)
        self._table, self._delay = table, delay

    @cached_property
    def fingerprint(self) -> int:
        return self._table.fingerprint

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        steps, last = np.arange(start, stop), int(self._table.block_sizes[index]) - 1
        frames, labelled = steps.clip(max=last), (steps - self._delay).clip(min=0)
        first = int(labelled[0]) if len(steps) else 0
        block = self._table.read_rows(index, first, min(stop, last + 1))
        moved = {k: v[(frames if k == "inputs" else labelled) - first] for k, v in block.items()}
        return moved | {"mask": steps >= self._delay}
