"""A record that repeats an earlier call's is not traced again, and any difference is noticed."""

import gc
import weakref
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.loops.cases import compare, leaf, nothing_prepared
from torchnerv import scan
from torchnerv.errors import BackendError
from torchnerv.loops.fusing import record, repeated

T, B, W = 6, 2, 3


@pytest.fixture(autouse=True, params=["by the signature", "by the outline"])
def _nothing_prepared(request, monkeypatch):
    if request.param == "by the signature":
        monkeypatch.setattr(repeated, "outline_to_take", lambda _: None)
    with nothing_prepared():
        yield


def traces():
    return patch.object(record, "Trace", wraps=record.Trace)


def leaky(gain, rate):
    return lambda h, x: (h := (gain.sigmoid() * h + rate * x).tanh(), h)


@pytest.mark.parametrize(
    "options",
    [
        lambda steps: {},
        lambda steps: {"reverse": True, "dim": 1},
        lambda steps: {"lengths": torch.tensor([steps, steps - 3])},
        lambda steps: {"resets": torch.rand(steps, B) < 0.3, "reset_to": leaf(W)},
    ],
)
def test_other_tensors_numbers_and_lengths_need_no_trace(options):
    with traces() as made:
        for steps, rate in [(T, 0.5), (T, 0.25), (T + 3, -2.0)]:
            own, gain = options(steps), leaf(W)
            xs = leaf(steps, B, W)
            xs = xs.transpose(0, 1) if "dim" in own else xs
            compare(leaky(gain, rate), leaf(B, W), xs, [gain], **own)
    assert made.call_count == 1


_CHOICES = st.fixed_dictionaries(
    {
        "rates": st.tuples(*[st.sampled_from([0.5, 0.25, 0.0, -0.0])] * 2),
        "is_tied": st.booleans(),
        "is_repeated": st.booleans(),
        "offset": st.integers(0, 1),
    }
)


@settings(max_examples=5)
@given(st.lists(_CHOICES, min_size=4, max_size=4))
def test_each_call_gets_its_own_kernel_and_arguments(calls):
    """Equal work on the weights is done once, so a kernel depends on which numbers are equal."""
    for own in (SimpleNamespace(**choices) for choices in calls):
        first = torch.randn(1).double().expand(W) if own.is_repeated else torch.randn(W).double()
        second, table = (
            first if own.is_tied else torch.randn(W).double(),
            torch.randn(2, W).double(),
        )

        def step(h, x, own=own, first=first, second=second, table=table):
            a, b = first * own.rates[0], second * own.rates[1]
            return (h := a * h + b * x + table[own.offset]), h / b

        with torch.no_grad():
            compare(step, leaf(B, W), leaf(T, B, W))


def test_an_exponent_or_a_flag_is_more_than_an_argument():
    init, xs = leaf(W, W), leaf(T, W, W)
    for exponent, keeps in [(2.0, True), (3.0, True), (3.0, False), (2.0, True)]:

        def step(h, x, exponent=exponent, keeps=keeps):
            return (h + x.sum(1, keepdim=keeps)).tanh() ** exponent, None

        with torch.no_grad():
            compare(step, init, xs)


def test_a_weight_that_is_thawed_gets_its_gradient():
    gain = leaf(W)
    for is_trained in (False, True, False):
        compare(leaky(gain.requires_grad_(is_trained), 0.5), leaf(B, W), leaf(T, B, W), [gain])


@pytest.mark.parametrize(
    ("effect", "cause"),
    [
        (lambda log, h: log.append(1), "changes an attribute or an object"),
        (lambda log, h: print(end=""), "calls print"),
        (lambda log, h: h.tolist(), "reaches a tensor's values"),
        (lambda log, h: h.register_hook(lambda gradient: gradient), "puts a hook"),
        (lambda log, h: setattr(h, "mark", 1), "an attribute of its carry"),
    ],
)
def test_what_a_step_does_besides_the_same_operations_is_noticed(effect, cause):
    inner, log = leaky(leaf(W), 0.5), []

    def run(effect):
        def step(h, x):
            h, y = inner(h, x)
            effect(log, h)
            return h, y

        scan(step, leaf(B, W), leaf(T, B, W), backend="fused")

    run(lambda log, h: None)
    with pytest.raises(BackendError, match=cause):
        run(effect)


def test_a_tensor_that_the_step_takes_from_its_carrys_place_is_noticed():
    init, other = leaf(B, W), leaf(B, W)
    for start in (other, init, other, init):
        compare(lambda h, x, start=start: (h * start + x, None), init, leaf(T, B, W), [other])


def test_an_index_out_of_range_raises_as_in_the_plain_loop():
    step = lambda tag, x: (x.gather(1, tag[:, None])[:, 0], tag)  # noqa: E731
    init, xs = torch.zeros(B, dtype=torch.long), torch.randint(W, (T, B, W))
    compare(step, init, xs)
    xs[3] = W
    with pytest.raises(RuntimeError, match="out of bounds"):
        scan(step, init, xs, backend="fused")


def test_a_seed_gives_the_same_numbers_with_and_without_a_trace():
    found = []
    with traces() as made:
        for _ in range(2):
            torch.manual_seed(0)
            step = lambda h, x: (h := h + torch.rand_like(x), h)  # noqa: E731
            found.append(scan(step, torch.ones(B, W), torch.ones(T, B, W), backend="fused")[1])
    assert made.call_count == 1
    assert torch.equal(*found)


def test_no_tensor_is_kept_alive():
    tensors = leaf(W), leaf(B, W), leaf(T, B, W)
    for _ in range(2):
        scan(leaky(tensors[0], 0.5), *tensors[1:], backend="fused")
    references = [*map(weakref.ref, tensors)]
    del tensors
    gc.collect()
    assert [own() for own in references] == [None] * 3
