"""The batch may lie on any axis, or within one, and the kernel does not depend on its size."""

import pytest
import torch

from tests.loops.cases import compare, leaf
from torchnerv import explain

WEIGHT = leaf(5, 5)


def layers(h, x):
    new = []
    for own in h:
        new.append(x := torch.layer_norm(own @ WEIGHT + x, [5]).tanh())
    return torch.stack(new), x


def without_inputs(h, _):
    return layers(h, 1)[0], h


def beams(h, x):
    scores = (h @ WEIGHT + x).view(-1, 7, 5).softmax(1)
    return (h := scores.flatten(0, 1)), h


def beams_of_one_input(h, x):
    return beams(h, x.repeat_interleave(7, 0))


def heads_first(h, x):
    return (h @ WEIGHT + x.repeat(7, 1)).tanh(), h.view(7, -1, 5).sum(0)


def filtered(z, x):
    y = z[0] + x
    return torch.stack([z[1] - y * WEIGHT[0, 0].tanh(), y * 0.1]), y


def apart(carry, x):
    return (carry[0] * 0.5 + x, (carry[1] @ WEIGHT).tanh().flip(0)), None


CASES = [
    (layers, lambda b: (leaf(4, b, 5), leaf(9, b, 5))),
    (lambda h, x: ((h * 0.5 + x).tanh(), h), lambda b: (leaf(4, b, 5), leaf(9, b, 5))),
    (lambda h, x: layers(h, x.t()), lambda b: (leaf(4, b, 5), leaf(9, 5, b))),
    (without_inputs, lambda b: (leaf(4, b, 5), None)),
    (beams, lambda b: (leaf(7 * b, 5), leaf(9, 7 * b, 5))),
    (beams_of_one_input, lambda b: (leaf(7 * b, 5), leaf(9, b, 5))),
    (heads_first, lambda b: (leaf(7 * b, 5), leaf(9, b, 5))),
    (filtered, lambda b: (leaf(2, b), leaf(9, b))),
    (apart, lambda b: ((leaf(b, 5), leaf(7, b, 5)), leaf(9, b, 5))),
]


@pytest.mark.parametrize(("step", "arguments"), CASES)
def test_one_kernel_serves_every_batch(step, arguments):
    kernels = set()
    for batch in (2, 3, 4, 5):
        title, kernel = explain(step, *arguments(batch), length=9, backend="fused").split("\n", 1)
        assert f"of {batch} rows" in title
        kernels.add(kernel)
        compare(step, *arguments(batch), [WEIGHT], length=9)
    assert len(kernels) == 1
