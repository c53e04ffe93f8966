"""A large tape is made again in segments during the backward pass."""

import pytest
import torch

from tests.loops.cases import compare, leaf
from torchnerv.compiler.runtime import launch


@pytest.mark.parametrize(
    "options",
    [{}, {"reverse": True, "lengths": torch.tensor([23, 0, 9])}, {"order": 2}, {"dim": 1}],
)
def test_segments(options, monkeypatch):
    monkeypatch.setattr(launch, "_SEGMENT_BYTES", 1000)
    spans, segments = [], launch.Launch.segments
    monkeypatch.setattr(
        launch.Launch, "segments", lambda own: spans.append(segments(own)) or spans[-1]
    )
    decay, own = leaf(20, 20), leaf(3, 20)

    def step(memory, x):
        read = (memory @ x[..., None]).squeeze(-1).tanh()
        return memory * decay.sigmoid() + read[..., None] * (x * own)[:, None], read

    compare(
        step,
        leaf(3, 20, 20),
        leaf(*((3, 23) if "dim" in options else (23, 3)), 20),
        [decay, own],
        **options,
    )
    assert len(spans[0]) == 4
