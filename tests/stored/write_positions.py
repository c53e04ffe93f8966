"""Stores states of buffers within an epoch, with the rows that came after each.

python -m tests.stored.write_positions FILE

Run it on the released commit, and never edit what an earlier release wrote.
"""

import json
import sys
import warnings
from itertools import islice, product
from pathlib import Path

from tests.data.buffers.readers import KINDS, blocks, rows_of
from torchnerv.data import SequenceBuffer, ShuffleBuffer

BUFFERS = {
    "resident": (ShuffleBuffer, {"buffer_size": 64}),
    "streamed": (ShuffleBuffer, {"buffer_size": 8}),
    "lanes": (SequenceBuffer, {"chunk_size": 1}),
}
CASES = {
    f"{name}; {kind}; {ranks}": (name, kind, ranks)
    for name, kind, ranks in product(BUFFERS, KINDS, (1, 2))
}


def buffer_for(name, kind, ranks):
    make, options = BUFFERS[name]
    reader = KINDS[kind](blocks([5, 21, 3, 11]))
    return make(reader, batch_size=4, seed=3, rank=ranks - 1, world_size=ranks, **options)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    lines = []
    for key, case in CASES.items():
        list(buffer := buffer_for(*case))
        list(islice(batches := iter(buffer), 3))
        lines.append(json.dumps([key, buffer.state_dict(), rows_of(batches)]))
    Path(sys.argv[1]).write_text("\n".join(lines) + "\n")
