"""No CUDA graph replays on freed memory, in a model of how torch keeps cuBLAS's workspaces."""

import gc
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchnerv.compiler.backends.triton import capture


class Cuda:
    """A stream's first product allocates its workspace, from the pool of any graph in capture.

    Dropping a graph frees its stream's workspace. Memory that is freed stays reserved for a pool's
    graphs for as long as one of them lives.
    """

    def __init__(self):
        cuda, self.handed_out, self.users = self, Counter(), Counter()
        self.workspaces, self.capturing = {}, None

        class CUDAGraph:
            def capture_begin(self, pool=None, **_):
                assert pool is None or cuda.users[pool], "torch cannot revive a pool"
                self.own, self.stream, self.workspace = pool or object(), cuda.current, None
                cuda.users[self.own] += 1
                cuda.capturing = self

            def capture_end(self):
                cuda.capturing = None

            def pool(self):
                return self.own

            def replay(self):
                assert not self.workspace.is_freed or self.workspace.pool is self.own

            def __del__(self):
                cuda.free_workspace(self.stream)
                cuda.users[self.own] -= 1

        self.CUDAGraph, self.current = CUDAGraph, Stream(0, -1)

    def Stream(self, device=None, priority=0):
        self.handed_out[priority] += 1
        return Stream(priority, self.handed_out[priority] % 32)

    def current_stream(self, device):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def product(self):
        fresh = SimpleNamespace(pool=self.capturing and self.capturing.own, is_freed=False)
        workspace = self.workspaces.setdefault(self.current, fresh)
        if self.capturing:
            self.capturing.workspace = workspace

    def free_workspace(self, stream):
        if stream in self.workspaces:
            self.workspaces.pop(stream).is_freed = True


@dataclass(frozen=True)
class Stream:
    priority: int
    number: int
    device = None

    def wait_stream(self, other):
        pass


@contextmanager
def modelled():
    with pytest.MonkeyPatch.context() as patch:
        cuda = Cuda()
        for name in ("CUDAGraph", "Stream", "current_stream", "stream"):
            patch.setattr(torch.cuda, name, getattr(cuda, name))
        patch.setattr(capture, "_FIRST_GRAPHS", {})
        try:
            yield cuda
        finally:
            capture._capture_stream.cache_clear()


EVENTS = "capture", "drop the oldest", "drop the newest", "torch.compile", "other streams"


@given(st.lists(st.sampled_from(EVENTS), max_size=12))
def test_every_graph_keeps_its_workspace(events):
    with modelled() as cuda:
        graphs = []
        for event in ("other streams", "capture", "capture", *events):
            if event == "capture":
                graphs.append(capture.captured(None, cuda.product, cuda.product))
            elif event == "torch.compile":
                for stream in list(cuda.workspaces):
                    cuda.free_workspace(stream)
            elif event == "other streams":
                for priority in [0, -1] * 32:
                    with cuda.stream(cuda.Stream(priority=priority)):
                        cuda.product()
            elif graphs:
                del graphs[0 if event == "drop the oldest" else -1]
            for k in range(len(graphs)):
                graphs[k].replay()


def test_graphs_for_two_streams_share_no_workspace():
    with modelled() as cuda:
        first = capture.captured(None, cuda.product, cuda.product)
        with cuda.stream(cuda.Stream()):
            second = capture.captured(None, cuda.product, cuda.product)
        assert first.workspace is not second.workspace
        assert first.pool() is not second.pool()


def test_the_collector_drops_no_graph_during_a_capture():
    seen = []
    with modelled() as cuda:
        capture.captured(None, cuda.product, lambda: seen.append(gc.isenabled()))
    assert [*seen, gc.isenabled()] == [False, True]
