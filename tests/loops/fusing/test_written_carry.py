"""A step may write to its carry, with all that this means in the plain loop."""

import pytest
import torch

from tests.loops.cases import by_hand, compare, leaf, never_taking_over, outcome
from torchnerv import explain, scan

GAIN = leaf(3)


def running_total(carry, x):
    total, _ = carry
    total += x * GAIN
    total[:, 0] *= 0.5
    return carry, total * 2


def spiking(carry, x):
    v, count = carry
    v += x
    count.add_(v > 0)
    return (v - v.sigmoid() * GAIN, count), v


def with_a_test(carry, x):
    return running_total(carry, x if (x < 40).all() else x / 50)


def with_a_transform(carry, x):
    return running_total(carry, torch.fft.fft(x).real)


def returning_it(carry, x):
    return running_total(carry, x)[0], carry[0][:, 1]


def returning_what_is_written_next(carry, x):
    carry, _ = spiking(carry, x)
    return carry, carry[0]


def swapping(carry, x):
    return running_total(carry, x)[0][::-1], None


def keeping_the_frame(carry, x):
    return (x, running_total(carry, x)[1]), None


def check(step, backend, trained=True, **options):
    """The gradients also go through `init`, which the caller may read afterwards."""
    start, xs, found = leaf(2, 3), leaf(30, 2, 3), []
    xs.data[20] = 50
    for run in (scan, by_hand):

        def from_copies(step, start, xs, run=run):
            init = (
                (start.clone() if trained else start.detach().clone()),
                torch.zeros(2, 3).double(),
            )
            last, ys = run(step, init, xs := xs.clone(), backend=backend, **options)
            return last, ys, init, xs, torch.tensor(init[0] is last[0])

        found.append(outcome(from_copies, step, start, xs, [GAIN]))
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("step", [running_total, spiking])
def test_writes(step, trained):
    with never_taking_over():
        check(step, "fused", trained, reverse=trained)


@pytest.mark.parametrize("step", [with_a_test, with_a_transform])
def test_the_plain_loop_and_torch_take_part(step):
    check(step, "fused")


@pytest.mark.filterwarnings("ignore::torchnerv.errors.FusionWarning")
@pytest.mark.parametrize(
    "step", [returning_it, returning_what_is_written_next, swapping, keeping_the_frame]
)
def test_writes_that_are_seen_elsewhere_are_stepped(step):
    init = torch.zeros(2, 3), torch.zeros(2, 3)
    assert "also in another place" in explain(step, init, torch.ones(30, 2, 3))
    with torch.no_grad():
        check(step, "auto")


def test_a_leaf_that_requires_a_gradient_raises():
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        scan(running_total, (leaf(2, 3), None), leaf(30, 2, 3), backend="fused")


def test_explain_leaves_init_alone():
    total = torch.zeros(2, 3).double()
    text = explain(running_total, (total, None), leaf(30, 2, 3), backend="fused")
    assert text.startswith("fused: 1 plain step, then 29 steps of 2 rows")
    assert (total.requires_grad, total.any()) == (False, False)


@pytest.mark.parametrize("backend", ["fused", "stepped"])
def test_lengths_stop_the_writes(backend):
    def run(_, init, xs, **options):
        return scan(lambda total, x: (total.add_(x), total), init.clone(), xs, **options)

    def step(total, x):
        return total + x, total + x

    compare(step, leaf(3, 2), leaf(9, 3, 2), backend=backend, run=run, lengths=[9, 4, 0])
