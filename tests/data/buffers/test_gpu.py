"""The buffers on a GPU: the host's batches, with no copy or wait for any of them."""

import time
from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.data.buffers.readers import Lazy
from torchnerv.data import SequenceBuffer, ShuffleBuffer
from torchnerv.errors import UserError

pytestmark = pytest.mark.gpu

BUFFERS = {
    "resident": partial(ShuffleBuffer, batch_size=16, buffer_size=8000),
    "streamed": partial(ShuffleBuffer, batch_size=16, buffer_size=1600),
    "lanes": partial(SequenceBuffer, batch_size=4, chunk_size=4, read_ahead=100),
}
EACH = pytest.mark.parametrize("make", BUFFERS.values(), ids=BUFFERS)


def reader(device="cpu"):
    rows = torch.arange(8000, device=device).split(80)
    return Lazy([{"row": row, "x": row[:, None].float().repeat(1, 40)} for row in rows], sized=True)


@EACH
@pytest.mark.parametrize("source", ["cpu", "cuda"])
@pytest.mark.parametrize("place", [("cuda", None), ("cpu", "cuda"), ("cuda", "cpu")])
def test_gives_the_hosts_batches_behind_a_slow_consumer(make, source, place):
    options = {"context": {"x": (2, 1)}, "shuffle": False, "max_block_rows": 30}
    buffer = make(reader(source), device=place[0], batch_device=place[1], **options)
    expected, found = list(make(reader(), **options)), []
    assert {value.device.type for b in buffer for value in b.values()} == {place[1] or place[0]}
    for batch in buffer:
        torch.cuda._sleep(10**6)  # the gathers queue up while the host runs ahead, and refills
        found.append(batch)
    torch.testing.assert_close(found, expected, check_device=False, rtol=0, atol=0)


@EACH
def test_shuffles_and_resumes(make):
    unbroken, restored = (make(reader(), device="cuda") for _ in range(2))
    steps = [(batch, unbroken.state_dict()) for batch in unbroken]
    rows = torch.cat([batch["row"].flatten() for batch, _ in steps]).tolist()
    assert sorted(rows) == list(range(8000)) != rows
    restored.load_state_dict(steps[250][1])
    torch.testing.assert_close(list(restored), [batch for batch, _ in steps[251:]])
    assert rows == torch.cat([batch["row"].flatten() for batch in make(reader())]).tolist()


@EACH
def test_a_reader_that_computes_on_the_gpu_sees_the_callers_work(make):
    scale, block = torch.zeros((), device="cuda"), torch.empty(80, device="cuda")

    class Computing:
        def __iter__(self):
            return ({"x": block.copy_(scale * number)} for number in range(100))

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        scale.fill_(1)
        found = torch.cat([batch["x"].flatten() for batch in make(Computing(), device="cuda")])
        assert found.long().bincount().tolist() == [80] * 100


def test_a_graph_is_captured_while_buffers_read_ahead():
    x = torch.zeros(4, device="cuda")
    for _ in range(20):
        next(batches := iter(BUFFERS["streamed"](reader(), device="cuda")))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x += 1
            time.sleep(0.02)
        graph.replay()
        assert sum(1 for _ in batches) == 499
    assert x.tolist() == [20] * 4


@EACH
def test_no_batch_waits_or_copies_from_the_host(make):
    buffer = make(reader(), context={"x": 5}, device="cuda")
    list(buffer), list(buffer)
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        torch.cuda.set_sync_debug_mode("error")
        try:
            batches = sum(1 for _ in buffer)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    names = [event.name for event in profiled.events()]
    assert batches == 500 <= len(names)
    assert not any("DtoH" in name for name in names)
    assert sum("HtoD" in name for name in names) <= (1 if make is BUFFERS["resident"] else 5 * 11)


def test_more_than_the_gpu_holds_is_refused():
    class Endless:
        def __iter__(self):
            return iter(lambda: {"x": torch.zeros(1, 1000)}, None)

    with pytest.raises(UserError, match="bytes on cuda:0"):
        next(iter(ShuffleBuffer(Endless(), batch_size=1, buffer_size=10**9, device="cuda")))
