"""Which way "auto" takes, for steps where one is clearly the faster."""

import pytest
import torch
from torch import nn

from torchnerv import explain


def way(step, shape, steps, dtype=torch.float32):
    init = torch.ones(shape, dtype=dtype)
    with torch.no_grad():
        return explain(lambda h, x: (h := step(h, x), h), init, init.expand(steps, *shape))


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (lambda h, x: 0.9 * h + x, (4, 8)),
        (lambda h, x: 0.9 * h + x, (20_000,)),
        (lambda h, x: (h + x).sin(), (32, 1024)),
        (lambda h, x: torch.cat([h, x], 1).topk(64).values, (32, 64)),
        (lambda h, x: (h + x).lgamma(), (32, 256)),
    ],
)
def test_a_kernel_pays(step, shape):
    assert way(step, shape, 100).startswith("fused")


@pytest.mark.parametrize(
    ("step", "dtype"), [(lambda h, x: (h + x).sin(), torch.float64), (torch.atan2, torch.float32)]
)
def test_functions_of_the_c_library_pay_only_for_few_elements(step, dtype):
    assert way(step, (2, 3), 1000, dtype).startswith("fused")
    assert "torch's own operations" in way(step, (32, 1024), 1000, dtype)


def test_a_call_must_repay_the_packing_of_large_weights():
    layer = nn.Linear(2048, 2048)
    ways = [way(lambda h, x: layer(h).tanh() + x, (1, 2048), steps) for steps in (8, 200)]
    assert "pays only from" in ways[0]
    assert ways[1].startswith("fused")
