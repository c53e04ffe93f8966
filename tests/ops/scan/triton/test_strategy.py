"""Which way a loop runs depends on its products and on the chip."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.scan.passes.loops import loop_of, named, times
from torchnerv.ops.scan.backends.triton.chip import H100, Chip
from torchnerv.ops.scan.backends.triton.replay import rounded_up
from torchnerv.ops.scan.backends.triton.strategy import strategies
from torchnerv.ops.scan.ir import Loop, apply
from torchnerv.ops.scan.passes.schedule import schedule

SMALL = Chip(64 * 1024, 65_536)


@pytest.mark.parametrize(
    ("width", "dtype", "chip", "kinds"),
    [
        (4, torch.float32, H100, ["registers", "graph"]),
        (64, torch.float32, H100, ["dot", "registers", "graph"]),
        (128, torch.float32, H100, ["registers", "graph"]),
        (128, torch.float32, H100._replace(tf32=True), ["dot", "registers", "graph"]),
        (128, torch.float32, SMALL._replace(tf32=True), ["graph"]),
        (256, torch.bfloat16, H100, ["dot", "registers", "graph"]),
        (256, torch.bfloat16, H100._replace(registers=16_384), ["registers", "graph"]),
        (512, torch.bfloat16, H100, ["graph"]),
    ],
)
def test_the_weights_must_fit(width, dtype, chip, kinds):
    h, weight = named("carry", 0, (1, width), dtype), named("weight", 0, (width, width), dtype)
    loop = Loop({h: apply("tanh", times(h, weight))}, loop_of(h).results)
    assert [strategy.kind for strategy in strategies(schedule(loop), chip)] == kinds


@given(st.integers(1, 10**6))
def test_a_graph_is_at_most_an_eighth_longer_than_its_call(steps):
    assert steps <= rounded_up(steps) == rounded_up(rounded_up(steps)) <= steps * 1.125


def test_few_graphs_serve_all_lengths():
    assert len({*map(rounded_up, range(129, 1025))}) == 24
