"""The tile of registers for sums of products, on each width of vector."""

from unittest.mock import patch

import pytest
import torch.nn.functional as F

from tests.compiler.backends.cpu.processors import NARROWER
from tests.compiler.passes.loops import loop_of, named
from tests.loops.cases import compare, leaf, vectors_across_rows
from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.ir.values import leaf as leaf_like
from torchnerv.compiler.ir.windows import Sliding, windows
from torchnerv.compiler.passes.contractions import best_tile, divided
from torchnerv.compiler.passes.schedule import schedule


def found_in(result):
    loop = loop_of(named("carry"))._replace(results={leaf_like("output", 0, result): result})
    return [work for nest in schedule(loop).nests() for work in divided(nest)[0]]


def test_only_a_sum_that_uses_both_factors_again_gets_a_tile():
    matrix, other = named("input", 0, (40, 40, 1)), named("input", 1, (1, 40, 40))
    signal, taps = named("input", 0, (500,)), named("weight", 0, (5, 1))
    assert found_in((matrix * other).sum([1]))
    assert found_in((windows(signal, Sliding(0, 1, 1), 5, 496) * taps).sum([0]))
    assert not found_in((matrix * named("input", 1, (1, 40, 1))).sum([1]))
    assert not found_in((matrix * other).max([1]))


@pytest.mark.parametrize(("vector_bytes", "registers"), [(64, 32), (32, 16), (16, 32)])
def test_a_tile_fills_its_vectors_and_hides_their_latency(vector_bytes, registers):
    (work,) = found_in((named("input", 0, (48, 40, 1)) * named("input", 1, (1, 40, 96))).sum([1]))
    tile = best_tile(work, vector_bytes, registers)
    assert (work.sizes[tile.axis], tile.lanes * 8) == (96, vector_bytes)
    assert 8 <= tile.counts[0] * tile.counts[1] < registers


@pytest.mark.parametrize("processor", [target.CPU, *NARROWER[:1]], ids=lambda own: own.name)
def test_sizes_that_fill_no_tile(processor):
    """The channels are far enough apart to be prefetched."""
    weight = leaf(5, 61, 3)

    def step(h, x):
        y = F.conv1d(h + x, weight / 20)
        return h * y.mean((1, 2), keepdim=True), (y, h[:, :11, :13] @ x[:, :13, :23])

    with patch.object(target, "CPU", processor), vectors_across_rows(False):
        compare(step, leaf(2, 61, 275), leaf(2, 2, 61, 275), [weight])
