"""Steps that are split at their cycles, against the loop by hand."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.loops.cases import (
    Sloped,
    by_hand,
    compare,
    in_chunks_of,
    leaf,
    never_taking_over,
    outcome,
)
from torchnerv import explain, scan
from torchnerv.errors import BackendError, FusionWarning

T, B, W = 9, 3, 4


def leaky(h, x):
    """The cycle of most tests here, which so share its kernels."""
    return (0.5 * h + x).tanh()


def spectrum(x):
    return torch.fft.fft(x).real


def between(before=spectrum, after=lambda h: h):
    return lambda h, x: (h := leaky(h, before(x)), after(h))


def parts(step, init, xs, **options):
    """The kind of each part, by its first word."""
    lines = explain(step, init, xs, **{"backend": "fused"} | options).splitlines()[1:]
    return [re.match(r"  \d+\. (\w+)", line)[1] for line in lines]


def check(step, init=None, xs=None, weights=(), chunk=4, **options):
    init, xs = leaf(B, W) if init is None else init, leaf(T, B, W) if xs is None else xs
    with never_taking_over(), in_chunks_of(chunk):
        return compare(step, init, xs, weights, **options)


def zeroed(x):
    y = spectrum(x).clone()
    y.view(-1)[::2] *= 3
    y[:, 1] = 0
    return y.relu_()


def through_a_transpose(x):
    y = x.reshape(B, 2, 2).i0()
    earlier = y.sum(1, keepdim=True)
    y.transpose(1, 2)[:, 0].sigmoid_()
    return (y * earlier).flatten(1)


def into_zeros(x):
    y = torch.zeros(B, W, dtype=x.dtype)
    y[:, :2] += spectrum(x)[:, 2:]
    return y


OFF_THE_CYCLE = {
    "whole sums": lambda h: (own := spectrum(h))[1, 1:].sum() * own[:, -1].mean(),
    "squared errors": lambda h: (
        F.mse_loss(own := spectrum(h), h) * F.mse_loss(h, own, reduction="sum")
    ),
    "fft": spectrum,
    "convolution": lambda x: F.conv2d(x.view(B, 1, 2, 2), x[:1].view(1, 1, 2, 2), padding=1)[
        :, 0, :2, :2
    ].flatten(1),
    "stft": lambda x: x.stft(2, 1, window=torch.ones(2), return_complex=True).real[:, 1, :W],
    "attention": lambda x: (
        F.scaled_dot_product_attention(*[x.i0().view(B, 1, 2, 2)] * 3).i0().flatten(1)
    ),
    "sort": lambda x: x.sort(-1).values,
    "mean over the batch": lambda x: x - x.mean(0),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "eigenvalues": lambda x: torch.linalg.eigvalsh(x.T @ x + torch.eye(W)).expand(B, W),
    "matrix exponential": lambda x: (x.view(B, 2, 2) / 4).matrix_exp().flatten(1),
    "no rule of vmap's": lambda x: x.flatten().take(torch.arange(B * W).flip(0).view(B, W)).i0(),
    "writes": zeroed,
    "a write to a view": through_a_transpose,
    "a write to zeros": into_zeros,
    "custom gradient": lambda x: spectrum(Sloped.apply(spectrum(x), lambda: 3.0)),
    "no gradient": lambda x: x + spectrum(x.detach()),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", OFF_THE_CYCLE)
def test_any_operation_may_stand_before_or_after_a_cycle(name, capfd):
    check(between(before=OFF_THE_CYCLE[name]))
    check(between(after=OFF_THE_CYCLE[name]))
    assert not capfd.readouterr().err  # where vmap would say that it loops


def ids_of(x):
    return (x[:, 0] > 0).long()


WITH_OTHER_GRADIENTS_FOR_A_STACK = {
    "max": lambda x: x.detach().sign().add(x - x.detach()).max() * x,
    "min": lambda x: x.detach().sign().add(x - x.detach()).min() * x,
    "median": lambda x: x.detach().sign().add(x - x.detach()).median() * x,
    "frequency": lambda x: F.embedding(ids_of(x), TABLE, scale_grad_by_freq=True),
    "padding": lambda x: F.embedding(ids_of(x), x, padding_idx=0),
    "select_scatter": lambda x: x.select_scatter(2 * x[0], 0, 1),
    "index_fill": lambda x: TABLE.index_fill(0, ids_of(x)[:1], TABLE.sum()),
    "clamp": lambda x: TABLE.clamp(x, x + 1),
}
TABLE = leaf(B, W)


@pytest.mark.parametrize("name", WITH_OTHER_GRADIENTS_FOR_A_STACK)
def test_each_step_has_its_own_gradient(name):
    function = WITH_OTHER_GRADIENTS_FOR_A_STACK[name]
    check(between(lambda x: spectrum(function(spectrum(x)))), weights=[TABLE])


def test_a_step_may_read_its_whole_sequence():
    xs = leaf(T, B, W)
    check(between(lambda x: spectrum((x - xs).i0().mean(0))), xs=xs, chunk=T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.data())
def test_chunks_masks_and_directions(dtype, data):
    steps, dim = data.draw(st.integers(1, 12)), data.draw(st.integers(0, 1))
    xs = torch.randn(steps, B, W, dtype=dtype)
    options = {"dim": dim, "reverse": data.draw(st.booleans())}
    if data.draw(st.booleans()):
        options["lengths"] = data.draw(st.lists(st.integers(0, steps), min_size=B, max_size=B))
        xs[torch.arange(steps)[:, None] >= torch.tensor(options["lengths"])] = torch.nan
    if data.draw(st.booleans()):
        options["resets"] = (torch.rand(steps, B) < 0.3).movedim(0, dim)
    xs, chunk = xs.movedim(0, dim).requires_grad_(), data.draw(st.integers(1, 12))
    with torch.set_grad_enabled(data.draw(st.booleans())):
        check(between(after=spectrum), leaf(B, W, dtype=dtype), xs, chunk=chunk, **options)


def test_with_lengths_a_mean_over_the_batch_sees_what_the_plain_loop_sees():
    step, lengths = between(lambda x: x - x.mean(0), lambda h: h * h.sum()), [T, 0, 4]
    arguments = step, leaf(B, W), leaf(T, B, W)
    with never_taking_over(), in_chunks_of(4):
        found = outcome(scan, *arguments, lengths=lengths, backend="fused")
    torch.testing.assert_close(found, outcome(scan, *arguments, lengths=lengths, backend="stepped"))


def test_cycles_alternate_with_the_work_between_them():
    def step(state, x):
        a = leaky(state[0], spectrum(x))
        b = leaky(state[1], spectrum(a))
        return (a, b, state[2] + F.mse_loss(b, x)), b.sort(0).indices

    init = leaf(B, W), leaf(B, W), leaf()
    assert parts(step, init, leaf(T, B, W)) == ["torch", "3", "torch", "3", "torch", "1"]
    check(step, init)


def test_cheap_work_stays_in_the_kernel():
    step = between(lambda x: spectrum(x).exp() * 2, lambda h: h.sin())
    text = explain(step, leaf(B, W), leaf(T, B, W), backend="fused")
    assert text.startswith("fused: 9 steps in 2 parts")
    assert text.endswith("0 products in the loop: exp, mul, add, tanh, sin")


def test_a_carry_that_only_delays_lies_on_no_cycle():
    def step(state, x):
        last, before_last, constant = state
        return (spectrum(x), last, constant), spectrum(before_last * constant + last)

    init = leaf(B, W), leaf(B, W), leaf(W)
    assert parts(step, init, leaf(T, B, W)) == ["torch"]
    for chunk in (1, 4, T):
        check(step, init, chunk=chunk)


def test_outputs_may_be_inputs_carries_or_constants():
    xs, constant = leaf(T, B, W), leaf(2)

    def step(h, x):
        return leaky(h, spectrum(x)), (x, h, h[:, 0], constant)

    _, (same, *_) = check(step, xs=xs, weights=[constant], chunk=T)
    assert same.data_ptr() != xs.data_ptr()


def test_inputs_may_be_complex():
    check(between(torch.abs), xs=leaf(T, B, W, dtype=torch.complex128))


def test_the_sort_of_an_expanded_axis_is_left_to_torch():
    def step(h, x):
        same = (h + x)[:, :1].expand(-1, 20)
        return h.tanh(), (same.sort().indices, same.clone().sort().indices)

    compare(step, leaf(B, W), leaf(5, B, W))


def test_second_derivatives():
    check(between(after=OFF_THE_CYCLE["custom gradient"]), order=2)


def test_a_scalar_of_each_step_widens_no_dtype():
    xs = torch.full((T, B, W), 0.1), torch.full((T,), 0.1, dtype=torch.float64)

    def step(_, x):
        return None, (spectrum(x[0] * x[1]), spectrum((x[0] > x[1]).float()))

    with never_taking_over():
        compare(step, None, xs)


class Spiking(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.MaxPool2d(2))
        self.v = 0.0

    def forward(self, count, x):
        self.v = 0.9 * self.v + super().forward(x).relu_()
        spike = Sloped.apply(self.v - 1, lambda: 4.0)
        self.v = self.v - spike.detach()
        return count + spike.flatten(1), None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("rows", "convolves"), [(B, "torch"), (8, "8")])
def test_batch_norm_keeps_its_statistics_in_the_order_of_the_steps(dtype, rows, convolves):
    ours, init = Spiking().to(dtype), torch.zeros(rows, 8, dtype=dtype)
    theirs, xs = copy.deepcopy(ours), leaf(T, rows, 1, 4, 4, dtype=dtype)
    assert parts(ours, init, xs) == [convolves, "2"]  # whose rows are the channels
    with never_taking_over(), in_chunks_of(3):
        found = outcome(scan, ours, init, xs, ours.parameters(), backend="fused")
    expected = outcome(by_hand, theirs, init, xs, theirs.parameters())
    torch.testing.assert_close(
        [found, ours.state_dict(), ours.v], [expected, theirs.state_dict(), theirs.v]
    )


def test_running_statistics_with_masks_are_those_of_the_plain_loop():
    norms = [nn.BatchNorm1d(W).double() for _ in range(2)]
    masks = {"lengths": [T, 0, 4], "resets": torch.rand(T, B) < 0.3}
    arguments = leaf(B, W), leaf(T, B, W)
    with never_taking_over():
        found = outcome(scan, between(norms[0]), *arguments, backend="fused", **masks)
    expected = outcome(scan, between(norms[1]), *arguments, backend="stepped", **masks)
    torch.testing.assert_close([found, norms[0].state_dict()], [expected, norms[1].state_dict()])


def with_a_stepped_cycle(cell):
    def step(state, x):
        h = cell(spectrum(x), spectrum(state[0]) / W)
        deep = state[1]
        for _ in range(40):
            deep = leaky(deep, h)
        return (Sloped.apply(h, lambda: 2.0), deep), deep

    return step


def test_a_cycle_with_no_fused_form_is_stepped_alone(monkeypatch):
    monkeypatch.setattr("torchnerv.loops.auto.costs.fewest_steps", lambda *_: 4)
    cell = nn.GRUCell(W, W).double()  # whose gates are written in place, through unsafe views
    step, init, xs = with_a_stepped_cycle(cell), (leaf(B, W), leaf(B, W)), leaf(20, B, W)
    assert parts(step, init, xs, backend="auto") == ["torch", "stepped", "3"]
    with pytest.warns(FusionWarning, match=r"steps a cycle by itself.*fft.*test_split.py"):
        check(step, init, xs, cell.parameters(), backend="auto")
    with pytest.raises(BackendError, match="fft"):
        scan(step, init, xs, backend="fused")


def test_random_numbers_are_fresh_at_each_step():
    def step(h, x):
        noise = spectrum(torch.randn(50, W)), F.dropout(spectrum(x)), torch.poisson(x.i0())
        return h, noise

    with never_taking_over():
        _, (normal, dropped, counts) = scan(step, None, torch.ones(200, 50, W), backend="fused")
    assert normal.std(0).mean() == pytest.approx((2 + 2**0.5) / 2, rel=0.05)
    assert dropped[..., 0].std(0).mean() == pytest.approx(4, rel=0.05)
    assert counts.var(0).mean() == pytest.approx(1.266, rel=0.05)


@pytest.mark.parametrize(
    ("work", "error"),
    [
        (lambda x: torch.linalg.cholesky(torch.eye(20) * x[0, 0]).sum() + spectrum(x), "positive"),
        (lambda x: spectrum(x).take((x[:1] < 0).long() * 99).expand(B, W), "out of range"),
    ],
)
def test_a_later_step_raises_as_in_the_plain_loop(work, error):
    xs = torch.ones(T, B, W, dtype=torch.float64)
    xs[6] = -1
    with pytest.raises((RuntimeError, IndexError), match=error):
        scan(between(work), leaf(B, W), xs, backend="fused")


def test_a_shape_that_depends_on_values_is_refused():
    step = between(lambda x: spectrum(x) * len(x.nonzero()))
    assert "shape depends on values (nonzero)" in explain(step, leaf(B, W), leaf(T, B, W))


def test_positions_that_torch_reads_unseen_are_refused():
    step = between(after=lambda h: h.tensor_split((h[0, :1] > 0).long() + 1, 1)[0].sum(1))
    assert "from Python (tensor_split)" in explain(step, leaf(B, W), leaf(T, B, W))


def test_memory_without_gradients_is_that_of_the_outputs_and_a_chunk():
    def peak(steps):
        xs = torch.randn(steps, B, W, dtype=torch.float64)
        step = between(lambda x: spectrum(x.repeat(1, 64))[:, :W], lambda h: h.repeat(1, 16))
        run = partial(scan, step, xs[0], xs, backend="fused")
        with torch.no_grad(), in_chunks_of(20):
            ys = run()[1]
            with torch.profiler.profile(profile_memory=True) as profile:
                run()
        events = profile.profiler.kineto_results.events()
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        return int(torch.tensor([size for _, size in changes]).cumsum(0).max()) - ys.nbytes

    assert peak(600) <= 1.05 * peak(60)
