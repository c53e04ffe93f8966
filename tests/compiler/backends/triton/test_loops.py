"""Whole loops against the plain loop, in each strategy and at sizes that fill no tile."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.workloads import loops, written
from tests.compiler.backends.triton.conftest import compare, strategies_used
from tests.compiler.backends.triton.steps import KINDS, cell
from tests.loops.cases import by_hand, check, leaf, outcome, tensors
from tests.loops.random_steps import fuzz_scan
from tests.nn.network.graphs import random_call, random_network, with_backend
from torchnerv import fuse, scan
from torchnerv.compiler.backends.triton import chip

pytestmark = pytest.mark.usefixtures("device")
on_triton = partial(scan, backend="triton")

AWKWARD = {
    "spiking": {"width": 390},
    "policy_lstm": {"width": 37},
    "slstm": {"heads": 3, "width": 11},
    "zoneout_lstm": {"width": 130},
    "world_model": {"width": 67, "groups": 3, "classes": 5},
    "liquid": {"width": 13},
    "selective_scan": {"width": 45, "modes": 7},
    "delta_rule": {"heads": 3, "width": 13},
    "attention_decoder": {"source": 11, "width": 21},
    "greedy_text": {"width": 19, "tokens": 23},
}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", loops.LOOPS)
def test_a_loop_of_the_benchmark(name, device):
    build = partial(loops.LOOPS[name], **AWKWARD.get(name, {}))
    if (case := build(steps=5, batch=3)).random and device.type != "cpu":
        assert loops.error(on_triton, build) < 5
        return
    # The CPU's kernel makes the same draws, and has the plain loop's distribution.
    runs = on_triton, partial(scan, backend="fused") if case.random else loops.plain_scan
    with strategies_used() as used:
        found = [torch.manual_seed(0) and loops.run(run, case) for run in runs]
    assert len(used) == 1 + bool(case.trained)
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ["advantages", "catchment", "resonator", "forecaster"])
def test_an_unchanged_model(name):
    on_triton = partial(fuse, backend="triton")
    fused, original = written.pair(written.MODELS[name], on_triton, steps=11, batch=3)
    for _ in range(2):
        with strategies_used() as used:
            torch.testing.assert_close(fused(), original(), rtol=1e-9, atol=1e-9)
        assert used


@pytest.mark.parametrize("seed", range(12))
def test_random_steps_that_change_between_calls(seed):
    fuzz_scan(seed, calls=2, backend="triton", most_steps=5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_lengths_resets_and_directions(kind, dtype):
    step, width, weights = cell(kind, dtype)
    new = partial(leaf, dtype=dtype)

    @settings(max_examples=4)
    @given(st.integers(1, 4), st.sampled_from([1, 3, 17]), *[st.booleans()] * 4)
    def one(steps, batch, dim, reverse, lengths, resets):
        batch = min(batch, 3) if kind == "graph" else batch
        sizes, options = (batch, steps) if dim else (steps, batch), {"reverse": reverse}
        xs = new(*sizes, width)
        if lengths:
            options["lengths"] = torch.randint(steps + 1, [batch])
            xs.data.movedim(int(dim), 0)[torch.arange(steps)[:, None] >= options["lengths"]] = 1e30
        if resets:
            options |= {"resets": torch.rand(sizes) < 0.3, "reset_to": new(width)}
        compare(step, new(batch, width), xs, weights, dim=int(dim), **options)

    with strategies_used() as used:
        one()
        one.hypothesis.inner_test(4, 3, True, True, True, True)
    assert {strategy.kind for strategy in used} == {kind}


@pytest.mark.parametrize("kind", KINDS)
def test_nan_stays_in_its_row_and_in_the_padding(kind):
    step, width, weights = cell(kind)
    xs, lengths = leaf(3, 3, width), torch.tensor([3, 1, 0])
    xs.data[1:, 1:] = torch.nan
    compare(step, leaf(3, width), xs, weights, lengths=lengths)
    _, (ys, _) = on_triton(step, xs[0], xs[:, [0, 1, 0]])
    assert ys.isnan().any(2).tolist() == [[False, t > 0, False] for t in range(3)]


@pytest.mark.parametrize("kind", KINDS)
def test_strided_tensors_and_a_loss_of_one_result(kind):
    step, width, weights = cell(kind)
    weights[-1].data = weights[-1].data.t().contiguous().t()
    init, xs = leaf(2 * width)[::2].expand(2, width), leaf(width, 2, 3).permute(2, 1, 0)
    for part in (lambda carry, _: carry, lambda _, ys: ys[1][1]):
        found = [
            outcome(lambda *a, run=run, part=part: part(*run(*a)), step, init, xs, weights)
            for run in (on_triton, by_hand)
        ]
        torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


@pytest.mark.usefixtures("new_kernels")
def test_rows_that_are_larger_than_a_tile(monkeypatch):
    monkeypatch.setattr(chip, "limits", lambda _: chip.Chip(48 * 1024, 1024))
    gain = leaf(11, 13)

    def step(h, x):
        h = (h * gain + x[:, None]).softmax(1) + h.amax((1, 2), keepdim=True).tanh()
        return h, h.sum(2)

    with strategies_used() as used:
        compare(step, leaf(2, 11, 13), leaf(3, 2, 13), [gain], lengths=[3, 2])
    assert used[0].parts.number == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_half_precision_is_as_near_to_float64_as_the_plain_loop(kind, autocast, dtype, device):
    step, width, weights = cell(kind)
    given = [leaf(3, width), leaf(4, 3, width), *weights]

    def results(run, own):
        for tensor in given:
            tensor.data = tensor.data.to(dtype).to(own)
        with torch.autocast(device.type, dtype, enabled=own == torch.float32):
            return tensors(outcome(run, step, *given[:2], weights))

    exact, own = results(by_hand, torch.float64), torch.float32 if autocast else dtype
    given[:] = [x.detach().requires_grad_() for x in given[:2]] + weights
    for found, plain, right in zip(
        results(on_triton, own), results(by_hand, own), exact, strict=True
    ):
        assert found.dtype == plain.dtype
        limit = 1.5 * (plain - right).norm() + torch.finfo(found.dtype).eps * right.norm()
        assert (found - right).norm() <= limit


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sums_in_half_precision_have_32_bits(dtype):
    gain, xs = (torch.ones(shape, dtype=dtype).requires_grad_() for shape in (1, (3, 2, 3000)))
    _, ys = on_triton(lambda _, x: (None, (x * gain).sum(1)), None, xs)
    assert torch.equal(ys, torch.full_like(ys, 3000))
    assert torch.equal(torch.autograd.grad(ys.sum(), gain)[0], gain.new_tensor([18_000]))


@pytest.mark.parametrize("seed", [6, 7])
def test_random_graphs(seed, device):
    net = with_backend(random_network(seed, future=True, mixing=False), "triton")
    with strategies_used() as used:
        check(net, random_call(net, 5, 3, True, True, device))
    assert used


@pytest.mark.parametrize("kind", KINDS)
def test_under_torch_compile(kind):
    torch.compiler.reset()
    step, width, weights = cell(kind)
    compiled = torch.compile(scan, fullgraph=True, backend="aot_eager")
    with strategies_used() as used:
        compare(
            step,
            leaf(2, width),
            leaf(3, 2, width),
            weights,
            run=compiled,
            lengths=torch.tensor([3, 1]),
        )
    assert [strategy.kind for strategy in used] == [kind] * 2


def test_gradients_of_gradients():
    step, width, weights = cell("dot")
    compare(step, leaf(2, width), leaf(3, 2, width), weights, order=2)
