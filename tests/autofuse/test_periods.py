"""A loop whose path repeats every few steps is fused with those steps as one."""

import re

import pytest
import torch

from tests.autofuse.cases import check
from tests.autofuse.test_forms import cell


def every_third_state(x, w):
    h, kept = x[0], []
    for t, frame in enumerate(x):
        h = cell(h, frame, w)
        if t % 3 == 0:
            kept.append(h)
    return kept, t


def two_slow_clocks_backwards(x, w):
    fast = slow = slower = x[0]
    for t in reversed(range(len(x))):
        if t % 2:
            slow = cell(slow, fast, w)
        if t % 3 == 1:
            slower = cell(slower, slow, w)
        fast = cell(fast, x[t] + slower, w)
    return fast, slow, slower


def sums_of_four_steps(x, w):
    h, sums = x[0], torch.zeros_like(x)
    for t in range(len(x)):
        h = cell(h, x[t], w)
        sums[t // 4] += h
    return sums


def a_ring_in_a_tensor(x, w):
    ring, out = x[:4] * 1, []
    for t in range(len(x)):
        out.append(cell(ring[(t - 3) % 4].clone(), x[t], w))
        ring[t % 4] = out[-1]
    return ring, torch.stack(out)


def a_ring_in_a_list_until_a_tensor_says_stop(x, w):
    ring, clock, t = [*x[:3]], torch.zeros(()), 0
    while clock < len(x) - 3:
        ring[t % 3] = cell(ring[t % 3], ring[(t + 1) % 3], w)
        clock, t = clock + 1, t + 1
    return ring, t


@pytest.mark.parametrize(
    "function",
    [
        every_third_state,
        two_slow_clocks_backwards,
        sums_of_four_steps,
        a_ring_in_a_tensor,
        a_ring_in_a_list_until_a_tensor_says_stop,
    ],
)
def test_most_steps_run_in_kernels(function):
    for steps in (47, 48):
        report = check(function, dtypes=[torch.float64], steps=steps)
        assert int(re.search(r"(\d+) of them in kernels", report)[1]) >= 36
