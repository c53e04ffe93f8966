"""A carry may start as a number, be a dataclass, or take another dtype, as in the plain loop."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from tests.loops.cases import by_hand, compare, leaf, never_taking_over
from tests.nn.network.graphs import assert_same
from torchnerv import explain, scan
from torchnerv.errors import BackendError, FusionWarning

pytestmark = pytest.mark.filterwarnings("error::torchnerv.errors.FusionWarning")


@pytest.fixture(params=["fused", "stepped", "auto"])
def backend(request):
    return request.param


def running_sum(total, x):
    return total + x, total


def by_sum(xs, start=0):
    return start + xs.sum(0), start + xs.cumsum(0) - xs


@pytest.mark.parametrize("start", [0.1, 2])
@pytest.mark.parametrize("steps", [1, 2, 30])
def test_a_number_that_becomes_a_tensor(backend, start, steps):
    xs = leaf(steps, 2, 3)
    total, ys = scan(running_sum, start, xs, backend=backend)
    assert_same([total, ys.expand_as(xs).double()], [*by_sum(xs, start)])


def test_a_number_with_other_options():
    xs = leaf(2, 30, 3)
    with never_taking_over():
        total, ys = scan(running_sum, 0.0, xs, dim=1, reverse=True, backend="fused")
    expected = by_sum(xs.transpose(0, 1).flip(0))
    assert_same([total, ys], [expected[0], expected[1].flip(0).transpose(0, 1)])
    assert torch.autograd.grad(ys.sum(), xs)[0][0, :, 0].tolist() == [*range(30)]
    assert explain(running_sum, 0.0, xs, dim=1, backend="fused").startswith(
        "fused: 1 plain step, then 29 steps"
    )
    total, ys = scan(running_sum, 0.0, xs[:0])
    assert (total, len(ys)) == (0.0, 0)
    with pytest.raises(ValueError, match=r"init is of type float.*torch\.tensor"):
        scan(running_sum, 0.0, xs, lengths=[1] * 30)


def test_a_number_for_a_step_that_takes_only_tensors():
    xs, calls = leaf(9, 2), []

    def step(best, x):
        calls.append(1)
        return torch.maximum(best, x), None

    assert_same(scan(step, -torch.inf, xs, backend="stepped")[0], xs.amax(0))
    assert len(calls) == 9


def test_a_number_that_stays_one_and_changes():
    def step(carry, x):
        h, t = carry
        return (h * 0.9**t + x, t + 1), t

    init, xs = (leaf(3), 0), leaf(30, 3)
    with pytest.warns(FusionWarning, match=r"Python number.*torch\.tensor"):
        (h, t), ys = scan(step, init, xs)
    expected = init
    for x in xs:
        expected, _ = step(expected, x)
    assert (t, ys.tolist(), h.tolist()) == (30, [*range(30)], expected[0].tolist())
    assert "Python number" in explain(step, init, xs)
    with pytest.raises(BackendError, match="Python number"):
        scan(step, init, xs, backend="fused")


@dataclass(frozen=True, slots=True)
class State:
    h: torch.Tensor
    rest: dict = field(default_factory=dict)


@dataclass
class Scaled:
    h: torch.Tensor
    rate: float = 0.5

    def __post_init__(self):
        self.h = self.h * self.rate


def nested(state, x):
    h = (state.h + x).tanh()
    return State(h, {"inner": State(state.rest["inner"].h + h)}), State(h)


def flat(carry, x):
    h = (carry[0] + x).tanh()
    return (h, carry[1] + h), h


@pytest.mark.parametrize("masks", [{}, {"lengths": [30, 4], "resets": torch.eye(30)[:, 2:4] > 0}])
def test_dataclasses(backend, masks):
    h, total, xs = leaf(2, 3), leaf(2, 3), leaf(30, 2, 3)
    last, ys = scan(nested, State(h, {"inner": State(total)}), xs, backend=backend, **masks)
    assert_same(((last.h, last.rest["inner"].h), ys.h), by_hand(flat, (h, total), xs, **masks))
    with pytest.raises(ValueError, match=r"init\.h is float64\[2, 3\]"):
        scan(lambda s, x: (State(x[0]), None), State(h), xs, backend=backend)


def test_a_dataclass_with_a_constant_is_fused_and_is_not_initialised_twice():
    def step(state, x):
        return Scaled(state.h + x, state.rate), state.h

    init, xs = Scaled(leaf(2, 3)), leaf(30, 2, 3)
    with never_taking_over():
        last, ys = scan(step, init, xs, backend="fused")
    assert last.rate == 0.5
    assert_same((last.h, ys), by_hand(lambda h, x: ((h + x) / 2, h), init.h, xs))


@pytest.mark.parametrize("init", [torch.full((2, 3), 0.1), torch.ones(2, 3, dtype=torch.long)])
@pytest.mark.parametrize("masks", [{}, {"lengths": [30, 4]}])
def test_a_carry_that_takes_the_dtype_of_the_sequence(backend, init, masks):
    total, ys = compare(running_sum, init, leaf(30, 2, 3), backend=backend, **masks)
    assert total.dtype == ys.dtype == torch.float64


def test_such_a_carry_is_reset_at_full_precision(backend):
    resets, xs = torch.arange(60).view(30, 2) == 9, leaf(30, 2, 3)
    ys = scan(running_sum, torch.zeros(2, 3), xs, resets=resets, reset_to=0.1, backend=backend)[1]
    assert ys[4, 1].tolist() == [0.1] * 3


class Model(torch.nn.Module):
    def forward(self, xs):
        state, _ = scan(lambda s, x: (State(s.h + x), None), State(torch.zeros_like(xs[0])), xs)
        return scan(running_sum, 0.0, xs)[0], state.h


def test_numbers_and_dataclasses_under_compile_and_export():
    class Widening(torch.nn.Module):
        def forward(self, xs):
            return scan(running_sum, xs[0].float() * 0, xs)[0]

    torch.compiler.reset()
    xs, longer, axes = leaf(6, 2, 3).detach(), leaf(9, 2, 3), [{0: torch.export.Dim.AUTO}]
    assert_same(torch.compile(Model(), fullgraph=True, backend="eager")(xs), (xs.sum(0),) * 2)
    assert_same(torch.compile(Widening(), backend="eager")(xs), xs.sum(0))
    exported = torch.export.export(Model(), (xs,), dynamic_shapes=axes).module()
    assert_same(exported(longer), (longer.sum(0),) * 2)
    exported = torch.export.export(Widening(), (xs,), dynamic_shapes=axes).module()
    assert_same(exported(longer), longer.sum(0))


@pytest.mark.parametrize("backend", ["fused", "stepped"])
def test_masks_that_are_filled_anew_before_the_backward_pass(backend):
    lengths, resets, xs = np.array([30, 4]), np.eye(30, dtype=bool)[:, 2:4].copy(), leaf(30, 2, 3)
    masks = {"lengths": torch.from_numpy(lengths), "resets": resets}
    losses = [scan(running_sum, xs[0], xs, backend=backend, **masks)[1].sum() for _ in range(2)]
    expected = torch.autograd.grad(losses[0], xs)
    lengths[:], resets[:] = [1, 30], True
    assert_same(torch.autograd.grad(losses[1], xs), expected)


def test_a_first_step_that_takes_no_number_changes_its_carry_only_once():
    def step(carry, x):
        carry["count"] = carry["count"] + 1
        carry["top"] = torch.maximum(carry["top"], x)
        return carry, None

    carry, _ = scan(step, {"count": 0, "top": 0.0}, leaf(6, 2, 3), backend="stepped")
    assert carry["count"] == 6
