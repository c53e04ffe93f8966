"""Sizes that the memory cannot hold are refused before they fill it."""

from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from tests.data.buffers.readers import blocks, rows_of
from torchnerv.data import SequenceBuffer, ShuffleBuffer
from torchnerv.data.buffers import memory
from torchnerv.errors import UserError

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="the limits are Linux's")

HUGE = 10**12


@contextmanager
def capped():
    """Leaves the process 1 GiB more, so that a missing refusal cannot harm the machine."""
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**30, before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


class Endless:
    read = 0

    def __iter__(self):
        while True:
            self.read += 1
            yield {"row": np.zeros((2, 1000))}


@pytest.mark.parametrize(
    ("kind", "options", "cure"),
    [
        (SequenceBuffer, {"batch_size": HUGE}, "lanes, over the limit"),
        (SequenceBuffer, {"rank": 0, "world_size": HUGE}, "lanes, over the limit"),
        (SequenceBuffer, {"chunk_size": HUGE}, "chunk_size"),
        (SequenceBuffer, {"chunk_size": 10**30}, "chunk_size"),
        (SequenceBuffer, {"batch_size": 10**6, "chunk_size": 10**6}, "chunk_size"),
        (SequenceBuffer, {"read_ahead": HUGE}, "read_ahead"),
        (SequenceBuffer, {"context": {"row": HUGE}}, "the context"),
        (ShuffleBuffer, {"context": {"row": HUGE}}, "the context"),
        (
            ShuffleBuffer,
            {"batch_size": HUGE, "buffer_size": HUGE, "drop_last": True},
            "buffer_size",
        ),
        (ShuffleBuffer, {"buffer_size": 10**5}, "buffer_size"),  # 1.6 GB: only the cap is short
        (ShuffleBuffer, {"rank": 0, "world_size": HUGE}, "world_size"),
    ],
)
def test_a_huge_size_is_refused_after_one_block_at_the_most(kind, options, cure):
    reader, own = Endless(), "chunk_size" if kind is SequenceBuffer else "buffer_size"
    with capped(), pytest.raises(UserError, match=cure):
        next(iter(kind(reader, **{"batch_size": 2, own: 2} | options)))
    assert reader.read <= 1


def test_padding_counts_where_the_data_is_small():
    with capped(), pytest.raises(UserError, match="one batch of 1,000,000 rows"):
        list(SequenceBuffer([{"x": np.zeros((2, 1000))}], batch_size=1000, chunk_size=1000))


@pytest.mark.parametrize("size", [HUGE, 10**30])
def test_a_size_beyond_small_data_costs_nothing(size):
    with capped():
        shuffled = ShuffleBuffer(
            blocks([6]), batch_size=size, buffer_size=size, max_block_rows=size
        )
        lanes = SequenceBuffer(blocks([6]), batch_size=1, chunk_size=2, read_ahead=size)
        assert sorted(rows_of(shuffled)) == rows_of(lanes) == list(range(6))


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": "9000",
                "job/memory.current": "5000",
                "job/memory.stat": "anon 4700\nactive_file 100\ninactive_file 200\n",
            },
        ),
        (
            "5:cpu:/\n4:memory:/not/mounted/here",
            {
                "memory/memory.limit_in_bytes": "9000",
                "memory/memory.usage_in_bytes": "5000",
                "memory/memory.stat": "inactive_file 7\ntotal_inactive_file 300\n",
            },
        ),
    ],
    ids=["a job's", "a container's"],
)
def test_free_memory_is_what_a_control_group_leaves(line, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.free_bytes(memory.HOST) == 4300
