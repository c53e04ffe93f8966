"""The order of the buffers' work on a GPU's streams, with stand-ins for them."""

import ctypes
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from tests.data.buffers.readers import blocks
from torchnerv.data import SequenceBuffer, ShuffleBuffer
from torchnerv.data.buffers import base, column, store

GPU = torch.device("cuda", 0)


class Stream:
    """Knows all work that is sure to have ended before its next work begins."""

    def __init__(self, device=None, priority=0):
        self.priority, self.after = priority, set()

    def record_event(self):
        return frozenset(self.after)

    def wait_event(self, event):
        self.after |= event

    def wait_stream(self, other):
        self.wait_event(other.record_event())


@pytest.fixture
def gpu(monkeypatch):
    """Stores keep their rows on the host, but use streams as they would on a GPU."""
    local, default, modes = threading.local(), Stream(), {}

    def current(device=None):
        return getattr(local, "stream", default)

    @contextmanager
    def on(stream):
        before, local.stream = current(), stream
        yield
        local.stream = before

    class OnGpu(store.Store):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._stream = store._upload_stream(GPU)

    def exchange(mode):
        modes[threading.get_ident()] = mode.contents.value

    stand_ins = {
        "Stream": Stream,
        "current_stream": current,
        "stream": on,
        "set_stream": lambda stream: setattr(local, "stream", stream),
        "device": lambda device: nullcontext(),
        "is_initialized": lambda: True,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=exchange)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(base, "Store", OnGpu)
    store._upload_stream.cache_clear()
    yield SimpleNamespace(current=current, on=on, modes=modes)
    store._upload_stream.cache_clear()


class Computed(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize(
    "make",
    [
        lambda reader: ShuffleBuffer(reader, batch_size=4, buffer_size=8),
        lambda reader: SequenceBuffer(reader, batch_size=1, chunk_size=4, read_ahead=2),
    ],
    ids=["rows", "lanes"],
)
def test_a_reader_its_copies_and_the_caller_take_turns(gpu, monkeypatch, make):
    copy, callers, copied = column._copy, Stream(), set()

    class Computing:
        def __iter__(self):
            for number in range(10):
                assert gpu.current() is callers
                assert copied <= callers.after  # so it may write to its array again
                callers.after.add(("computed", number))
                yield {"x": torch.full([4], number + 1).as_subclass(Computed)}

    def copying(target, at, rows):
        assert gpu.current() is store._upload_stream(GPU)
        if number := int(rows[0]):
            assert ("computed", number - 1) in gpu.current().after
            assert number <= 4 or ("gathered", number - 4) in gpu.current().after
            gpu.current().after.add(("copied", number))
            copied.add(("copied", number))
        copy(target, at, rows)

    monkeypatch.setattr(column, "_copy", copying)
    with gpu.on(callers):
        for number, _ in enumerate(make(Computing()), 1):
            assert ("copied", number) in callers.after
            callers.after.add(("gathered", number))
    assert len(copied) == 10


def test_no_store_can_spoil_a_capture(gpu, monkeypatch):
    copy, seen = column._copy, set()

    def copying(*arguments):
        seen.add((gpu.current(), gpu.modes.pop(threading.get_ident(), None)))
        gpu.current().after.add(arguments[2][0])
        copy(*arguments)

    monkeypatch.setattr(column, "_copy", copying)
    for _ in range(20):
        for batch in ShuffleBuffer(blocks([4] * 3), batch_size=4, buffer_size=4):
            assert int(batch["row"].min()) in gpu.current().after
    ((stream, mode),) = seen
    assert (stream.priority, mode) == (-1, 2)  # outside the pool of captures, and relaxed
    assert not gpu.modes
