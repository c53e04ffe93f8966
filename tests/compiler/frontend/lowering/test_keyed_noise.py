"""A kernel on a CPU computes its random numbers from a key for each frame."""

import pytest
import torch

from torchnerv import explain, scan
from torchnerv.compiler.frontend.lowering.keyed_noise import keys
from torchnerv.compiler.ir.primitives import PRIMITIVES


def drawn(draw, dtype, steps=50, batch=20, width=500):
    xs = torch.zeros(width, dtype=dtype).expand(steps, batch, -1)
    return scan(lambda _, x: (None, draw(x)), None, xs, backend="fused")[1]


def splitmix(seed, count):
    for k in range(1, count + 1):
        z = (seed + k * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def test_the_interpreter_has_splitmix64():
    states = (torch.arange(50) + 1) * (0x9E3779B97F4A7C15 - 2**64) + 1234567
    found = PRIMITIVES["scramble"].function(states).tolist()
    assert [z % 2**64 for z in found] == [*splitmix(1234567, 50)]


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 24), (torch.float64, 53)])
def test_a_frame_has_the_numbers_of_its_key(dtype, bits):
    drawn(torch.rand_like, dtype, 3, 2)
    torch.manual_seed(0)
    found = drawn(torch.rand_like, dtype, 3, 2)
    torch.manual_seed(0)
    torch.rand(2, 500, dtype=dtype)  # as the step does while it is recorded
    seeds = keys((6,), generator=None, dtype=torch.int64).tolist()
    expected = [[z % 2**bits / 2**bits for z in splitmix(seed, 500)] for seed in seeds]
    assert found.flatten(0, 1).tolist() == expected


@pytest.mark.parametrize(
    ("draw", "cumulative"), [(torch.rand_like, lambda x: x), (torch.randn_like, torch.special.ndtr)]
)
def test_the_whole_distribution_and_no_correlation(draw, cumulative):
    uniform = cumulative(drawn(draw, torch.float32).double())
    count = uniform.numel()
    gaps = uniform.flatten().sort().values - torch.arange(count) / count
    assert gaps.abs().max() < 2 / count**0.5  # Kolmogorov and Smirnov's test, at 0.1%
    centred = (uniform - 0.5) * 12**0.5
    for axis, lag in [(0, 1), (1, 1), (2, 1), (2, 2), (2, 16), (2, 250)]:
        assert (centred * centred.roll(lag, axis)).mean().abs() < 5 / count**0.5


def test_no_memory_holds_the_numbers():
    def step(h, x):
        return h * torch.rand_like(x), None

    h, sizes = torch.ones(4, 256, requires_grad=True), []
    xs = torch.zeros(30, 4, 256)
    assert "scramble" in explain(step, h, xs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda x: x):
        scan(step, h, xs, backend="fused")
    assert 0 < sum(sizes) < xs.nbytes / 4
