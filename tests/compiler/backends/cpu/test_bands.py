"""Rows that go through a chunk in bands, tapes that are made again, and carries in registers."""

import gc
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.loops.cases import compare, divided_as, leaf
from torchnerv import scan
from torchnerv.compiler.backends.cpu import pauses
from torchnerv.compiler.backends.cpu.kernel import CpuKernel
from torchnerv.compiler.backends.cpu.registers import fits_in_registers


@contextmanager
def launches():
    """Give the schedule and the tape of each kernel that runs within it."""
    found, call = [], CpuKernel.__call__

    def noted(kernel, plan, tensors, numbers, tape):
        found.append((kernel.schedule, tape))
        call(kernel, plan, tensors, numbers, tape)

    with patch.object(CpuKernel, "__call__", noted):
        yield found


def matrix_state(new, steps, batch):
    decay, own = new(20, 20), new(batch, 20)

    def step(memory, x):
        read = (memory @ x[..., None]).squeeze(-1).tanh()
        return memory * decay.sigmoid() + read[..., None] * (x * own)[:, None], read

    return step, new(batch, 20, 20), new(steps, batch, 20), [decay, own]


def filter_of_each_row(new, steps, batch):
    gain, poles = new(), new(batch, 2)

    def step(state, x):
        y = gain * x + state[:, 0]
        return torch.stack([state[:, 1], x], 1) - 0.2 * poles * y[:, None], y

    return step, new(batch, 2), new(steps, batch), [gain, poles]


def counting_neuron(new, steps, batch):
    table = torch.tensor([0.5, -1.0, 2.0]).to(new())

    def step(state, x):
        v, count, fired = state
        v = torch.where(fired, 0, v) * 0.9 + x * table[count]
        return (v, torch.where(fired, 2 - count, count), v > 1), v

    init = new(batch), torch.arange(batch) % 3, torch.arange(batch) % 2 == 0
    return step, init, new(steps, batch), []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("build", "replays", "in_registers"),
    [(matrix_state, True, False), (filter_of_each_row, True, True), (counting_neuron, False, True)],
)
@settings(max_examples=8)
@given(
    batch=st.sampled_from([5, 37]),
    division=st.tuples(*[st.integers(1, 2)] * 3, st.integers(1, 5), st.integers(1, 3)),
    reverse=st.booleans(),
    padded=st.booleans(),
    milliseconds=st.sampled_from([0, 300]),
)
def test_any_division(
    build, replays, in_registers, dtype, batch, division, reverse, padded, milliseconds
):
    torch.manual_seed(0)
    case = build(
        lambda *shape: (0.5 * leaf(*shape, dtype=dtype)).detach().requires_grad_(), 9, batch
    )
    lengths = torch.arange(batch) * 7 % 10 if padded else None
    with (
        divided_as(*division),
        patch.object(pauses, "MILLISECONDS", milliseconds),
        launches() as found,
    ):
        compare(*case, reverse=reverse, lengths=lengths)
    assert {bool(schedule.replay) for schedule, _ in found} == {replays}
    assert {fits_in_registers(schedule) for schedule, _ in found} == {in_registers}


@settings(max_examples=40)
@given(
    steps=st.integers(2, 40),
    batch=st.sampled_from([1, 2, 16, 19]),
    order=st.permutations(range(3)),
    dim=st.integers(0, 1),
    chunk=st.sampled_from([3, 16, 40]),
    reverse=st.booleans(),
    padded=st.booleans(),
)
def test_any_layout_of_a_narrow_sequence(steps, batch, order, dim, chunk, reverse, padded):
    def step(h, x):
        h = 0.5 * h * x[0].clamp(-1, 1) + x[1][:, 0] - x[1][:, 2] + x[2] + x[3]
        return h, (h, x[1] * h[:, None])

    torch.manual_seed(0)
    sizes = (batch, steps, 3) if dim else (steps, batch, 3)
    x = torch.randn([sizes[k] for k in order]).permute([order.index(k) for k in range(3)])
    lengths = torch.arange(batch) * 7 % (steps + 1) if padded else None
    if padded:
        x.transpose(0, dim)[torch.arange(steps)[:, None] >= lengths] = torch.nan
    repeated = (torch.randn(shape).expand(sizes[:2]) for shape in (sizes[1], (sizes[0], 1)))
    xs = x[..., 1].detach().requires_grad_(), x.requires_grad_(), *repeated
    with divided_as(2, 1, 1, chunk), launches() as found:
        compare(step, torch.randn(batch), xs, dim=dim, reverse=reverse, lengths=lengths)
    assert any(fits_in_registers(schedule) for schedule, _ in found)


@pytest.mark.parametrize("options", [{"order": 2}, {"dim": 1}])
def test_a_replay_keeps_few_carries(options):
    step, init, xs, weights = matrix_state(leaf, 40, 5)
    with launches() as found:
        compare(step, init, xs.transpose(0, options.get("dim", 0)), weights, **options)
    assert found[0][1].nbytes < 4 * init.nbytes


def test_what_only_a_replay_reads_may_not_change():
    def step(memory, x):
        memory = (memory + x[:, None]).tanh()
        return memory, memory.sum(1)

    xs = leaf(9, 3, 20) * 1
    _, ys = scan(step, leaf(3, 20, 20), xs, backend="fused")
    xs += 1
    with pytest.raises(RuntimeError, match="inplace"):
        ys.sum().backward()


def neuron_after(encode, bias):
    def step(v, x):
        v = 0.9 * v + encode(x) + bias
        return v, v.sigmoid()

    return step


@pytest.mark.parametrize("is_private", [False, True])
def test_what_the_plain_loop_does_not_save_may_change(is_private):
    """Only an input that another part has made is replayed, and the bias from a copy."""
    encode = (lambda x: torch.fft.fft(x * 2).real) if is_private else (lambda x: x)
    v, sources, gradients = leaf(3, 40), (leaf(9, 3, 40), leaf(40)), []
    for backend in ("fused", "stepped"):
        xs, bias = (x * 1 for x in sources)
        with launches() as found:
            _, ys = scan(neuron_after(encode, bias), v, xs, backend=backend)
        assert {bool(schedule.replay) for schedule, _ in found} <= {is_private}
        xs.detach().zero_(), bias.detach().zero_()
        gradients.append(torch.autograd.grad(ys.sum(), [v, *sources]))
    torch.testing.assert_close(*gradients, rtol=1e-12, atol=1e-12)
    compare(neuron_after(encode, sources[1]), v, sources[0], sources[1:], order=2)


def test_the_backward_pass_frees_the_inputs():
    xs = leaf(9, 3, 40) * 1
    _, ys = scan(neuron_after(lambda x: x, leaf(40)), leaf(3, 40), xs, backend="fused")
    memory, xs = weakref.ref(xs.untyped_storage()), None
    ys.sum().backward(retain_graph=True)
    assert memory() is not None
    ys.sum().backward()
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("backward", [False, True])
def test_only_one_pass_has_a_product(backward):
    """The two must still agree on the tape's layout, and on the plan."""
    weight = torch.randn(16, 16, dtype=torch.float64) / 4

    class Feedback(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ weight

    def step(h, x):
        h = Feedback.apply(h + x).tanh() if backward else h + x * (x @ weight).tanh().detach()
        return h, h

    with launches() as found:
        compare(step, leaf(3, 16), leaf(9, 3, 16))
    assert [bool(schedule.products()) for schedule, _ in found] == [not backward, backward]
