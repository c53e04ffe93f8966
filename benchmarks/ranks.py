"""How much of an indexable reader each rank reads in an epoch.

python benchmarks/ranks.py
"""

from collections import deque
from collections.abc import Sequence
from functools import partial

import numpy as np
from measure import print_table

from torchnerv.data import SequenceBuffer, ShuffleBuffer

BUFFERS = {
    "ShuffleBuffer": partial(ShuffleBuffer, batch_size=256, buffer_size=81_920),
    "SequenceBuffer": partial(SequenceBuffer, batch_size=32, chunk_size=50),
}


class Counting(Sequence):
    def __init__(self) -> None:
        self.block_sizes, self.read = np.random.default_rng(0).integers(100, 1000, 5000), 0

    def __len__(self) -> int:
        return len(self.block_sizes)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        self.read += self.block_sizes[index]
        return {"inputs": np.zeros(self.block_sizes[index], np.float32)}


def share(name: str, rank: int, ranks: int) -> float:
    deque(BUFFERS[name](reader := Counting(), rank=rank, world_size=ranks), maxlen=0)
    return reader.read / reader.block_sizes.sum()


if __name__ == "__main__":
    print_table(
        "The most that one rank reads, of 5,000 utterances of 100 to 1,000 frames",
        ["", "2 ranks", "4 ranks"],
        [
            [name, *(f"{max(share(name, r, n) for r in range(n)):.1%}" for n in (2, 4))]
            for name in BUFFERS
        ],
    )
