"""A step that keeps to an earlier outline needs no record, and one that does not is run anew."""

import contextlib
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.loops.cases import Sloped, as_step, by_hand, compare, leaf, nothing_prepared
from torchnerv import scan
from torchnerv.loops.fusing import dispatch, repeated

pytestmark = pytest.mark.filterwarnings("ignore::torchnerv.errors.FusionWarning")
T, B, W = 200, 2, 3


@pytest.fixture(autouse=True)
def _nothing_prepared():
    with nothing_prepared():
        yield


def records():
    return patch.object(dispatch, "RecordedStep", wraps=dispatch.RecordedStep)


@pytest.mark.parametrize("masks", [False, True])
def test_a_layer_is_recorded_once_and_gets_its_present_weights(masks):
    cell = nn.LSTMCell(W, W).double()
    with records() as made:
        for steps in (5, 5, 7):
            cell.weight_hh, start = nn.Parameter(torch.randn_like(cell.weight_hh)), leaf(B, W)
            options = {"lengths": [steps, 2], "resets": torch.rand(steps, B) < 0.3} if masks else {}
            step = lambda state, x: (state := cell(x, state), state[0])  # noqa: E731
            compare(step, (start, start), leaf(steps, B, W), cell.parameters(), **options)
    assert made.call_count == 1


def test_a_step_with_an_annealed_number_is_seldom_started_twice():
    with patch.object(repeated, "_attempt", wraps=repeated._attempt) as attempts:
        for k in range(30):
            compare(as_step(lambda x, h, rate=k / 30: rate * h + x), leaf(B, W), leaf(5, B, W))
    assert 1 <= attempts.call_count <= 4


def counting(own, h):
    own.count += 1
    return h


def counting_and_more(own, h):
    own.log.append(1)
    return h * 2


def writing(own, h):
    own.total.add_(1)
    return h


def printing(own, h):
    print("step")
    return h


def keeping_state(own, h):
    own.total = own.total + h.detach()
    return h + own.total


def without_gradients(own, h):
    with torch.no_grad():
        scale = h.abs()
    return h * scale


def catching_all(own, h):
    with contextlib.suppress(BaseException):
        h = h * 2
    own.total.add_(1)
    return h


def printing_and_catching_all(own, h):
    try:  # noqa: SIM105, since the watch is to meet the print first
        print("step")
    except BaseException:
        pass
    return h


def in_a_function(own, h):
    return Sloped.apply(h, lambda: 2.0)


def with_a_hook(own, h):
    h.register_hook(lambda gradient: 2 * gradient)
    return h


@pytest.mark.parametrize(
    "change",
    [
        counting,
        counting_and_more,
        writing,
        printing,
        keeping_state,
        without_gradients,
        catching_all,
        printing_and_catching_all,
        in_a_function,
        with_a_hook,
        lambda own, h: h.detach(),
        lambda own, h: own.total,
    ],
)
def test_a_step_that_has_changed_does_all_as_often_as_the_plain_loop(change, capsys):
    def outcome(run):
        own = SimpleNamespace(count=0, log=[], total=torch.zeros(B, W).double(), change=None)

        def step(h, x):
            h = (h + x).tanh()
            return (own.change(own, h) if own.change else h), h

        with records() as made:
            for _ in range(3):
                run(step, init, xs)
        assert made.call_count <= 1
        own.change = change
        h, ys = run(step, init, xs)
        assert torch.is_grad_enabled()
        gradient = torch.autograd.grad(h.sum() + ys.sum(), xs)
        return h, ys, gradient, own.count, own.log, own.total, len(capsys.readouterr().out)

    init, xs = leaf(B, W), leaf(T, B, W)
    torch.testing.assert_close(outcome(scan), outcome(by_hand))


def test_the_same_calls_within_a_function_get_its_gradient():
    own = SimpleNamespace(function=torch.Tensor.tanh)
    for own.function in [torch.Tensor.tanh] * 2 + [lambda h: Sloped.apply(h, lambda: 2.0)]:
        compare(lambda h, x: (own.function(h + x), None), leaf(B, W), leaf(5, B, W))


def test_a_step_that_begins_to_draw_gets_the_numbers_of_its_seed():
    own, xs = SimpleNamespace(chance=0.5), leaf(5, B, W)

    def seeded(chance):
        own.chance = chance
        torch.manual_seed(0)
        return scan(as_step(lambda x, h: F.dropout(h + x, own.chance)), xs[0], xs, backend="fused")

    expected = seeded(0.5)
    with nothing_prepared():
        assert torch.equal([*map(seeded, (0.0, 0.0, 0.5))][-1][1], expected[1])


@pytest.mark.parametrize(
    "read",
    [
        lambda x, n: x * torch.full((), n.double()),
        lambda x, n: x.roll(n, 1),
        lambda x, n: x[:, [0, n, n]],
        lambda x, n: x.add(x, alpha=n),
    ],
)
def test_a_value_that_torch_reads_from_a_tensor_may_change(read):
    number = torch.tensor(1)
    with torch.no_grad():
        for value in (1, 1, 2):
            number.fill_(value)
            compare(lambda h, x: (h + read(x, number), None), leaf(B, W), leaf(5, B, W))


@pytest.mark.parametrize("is_on_first", [False, True])
def test_a_mode_that_changes_torchs_functions_is_followed_when_it_comes_or_goes(is_on_first):
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result / 2 if func is torch.tanh else result

    step = as_step(lambda x, h: torch.tanh(h + x))
    for is_on in (is_on_first, is_on_first, not is_on_first):
        with Halving() if is_on else contextlib.nullcontext():
            compare(step, leaf(B, W), leaf(5, B, W))
