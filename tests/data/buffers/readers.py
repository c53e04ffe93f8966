"""Readers of every kind over numbered rows, and the plain definition of context."""

import threading
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from hypothesis import strategies as st


def blocks(sizes, field="row"):
    borders = [0, *accumulate(sizes)]
    return [{field: np.arange(start, stop)} for start, stop in pairwise(borders)]


class Stream:
    """Can only be iterated. Counts the rows that it gives."""

    def __init__(self, blocks, sized=False):
        self.blocks, self.read = blocks, 0
        if sized:
            self.block_sizes = [len(next(iter(block.values()))) for block in blocks]

    def _give(self, block):
        self.read += len(next(iter(block.values())))
        return block

    def __iter__(self):
        return map(self._give, self.blocks)


class Lazy(Stream, Sequence):
    def __len__(self):
        return len(self.blocks)

    def __getitem__(self, index):
        return self._give(self.blocks[index])


KINDS = {
    "list": list,
    "lazy, sized": lambda found: Lazy(found, sized=True),
    "lazy": Lazy,
    "stream, sized": lambda found: Stream(found, sized=True),
    "stream": Stream,
}
kinds = st.sampled_from(list(KINDS))
sizes = st.lists(st.integers(0, 25), min_size=1, max_size=10).filter(any)
contexts = st.none() | st.tuples(st.integers(0, 4), st.integers(0, 4))


@st.composite
def two_cuttings(draw):
    """Block sizes for two readers of as many rows: alike, or cut elsewhere."""
    first = draw(sizes)
    cuts = sorted(draw(st.lists(st.integers(0, sum(first)), max_size=6)))
    other = [stop - start for start, stop in pairwise([0, *cuts, sum(first)])]
    return first, draw(st.sampled_from([first, other]))


def spliced(sizes, context):
    """For each row, the numbers of its neighbours."""
    rows = []
    for block in blocks(sizes):
        for row in block["row"]:
            around = range(row - context[0], row + context[1] + 1)
            rows.append([min(max(i, block["row"][0]), block["row"][-1]) for i in around])
    return torch.tensor(rows)


def rows_of(batches):
    return [row for batch in batches for row in batch["row"].flatten().tolist()]


def reading_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("torchnerv")]
