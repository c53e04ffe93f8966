"""Long searches give torch's positions, and many samples have the right chances."""

import math

import pytest
import torch

from tests.loops.cases import compare
from torchnerv import scan


@pytest.mark.parametrize("size", [65, 128])
def test_searchsorted(size):
    shared, own = torch.randn(size).round(decimals=1).sort()[0], torch.rand(3, size).cumsum(1) - 9
    xs = torch.randn(5, 3, 20).round(decimals=1) * 2
    xs[0, 0, :3] = torch.tensor([math.nan, math.inf, -math.inf])

    def step(_, x):
        found = [torch.searchsorted(shared, x, right=right) for right in (False, True)]
        return None, [*found, torch.searchsorted(own, x), torch.searchsorted(shared, x[:, 0] + 0)]

    compare(step, None, xs)


@pytest.mark.parametrize("shape", [(13,), (2, 13)])
def test_multinomial(shape):
    weights = torch.rand(shape) * (torch.arange(13) % 3 > 0)
    xs = weights.expand(100, *shape)
    drawn = scan(lambda _, p: (None, p.multinomial(400, True)), None, xs, backend="fused")[1]
    found = torch.nn.functional.one_hot(drawn, 13).float().mean([0, -2])
    assert (found[weights == 0] == 0).all()
    torch.testing.assert_close(found, weights / weights.sum(-1, True), rtol=0, atol=0.01)
    assert not torch.equal(drawn[1], drawn[2])
