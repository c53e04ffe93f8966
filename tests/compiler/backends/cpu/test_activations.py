from typing import NamedTuple

import pytest
import torch

from torchnerv.compiler.backends.cpu.primitives import kernel
from torchnerv.compiler.backends.cpu.primitives.activations import sigmoid, tanh
from torchnerv.compiler.backends.cpu.primitives.job import Real1, Real2
from torchnerv.compiler.backends.cpu.primitives.vector import lanes, load, store


class Both(NamedTuple):
    x: Real1
    y: Real2


def both(job: Both):
    for j in range(0, len(job.x), lanes(job.x)):
        store(job.y[0], j, tanh(load(job.x, j)))
        store(job.y[1], j, sigmoid(load(job.x, j)))


def apply(x):
    y = x.new_empty(2, len(x))
    kernel.launch(both, Both(x, y), x.dtype, 1)
    return y


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 4e-7), (torch.float64, 1e-15)])
def test_error(dtype, bound):
    x = torch.linspace(-60, 60, 2_000_003, dtype=dtype)
    expected = torch.stack([x.double().tanh(), x.double().sigmoid()])
    assert (apply(x) - expected).abs().max() < bound


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_saturation_zero_and_nan(dtype):
    x = torch.tensor([-torch.inf, -1e30, -60, 0, 60, 1e30, torch.inf, torch.nan], dtype=dtype)
    odd = torch.tensor([-1, -1, -1, 0, 1, 1, 1, torch.nan], dtype=dtype)
    expected = torch.stack([odd, (1 + odd) / 2])
    torch.testing.assert_close(apply(x), expected, rtol=0, atol=0, equal_nan=True)
