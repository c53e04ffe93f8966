"""Every fast backend against the float64 reference."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from tests.helpers import python
from tests.ops.rnn.conftest import GRUS_ALONE, on
from tests.rnn_case import (
    Case,
    assert_same,
    cases,
    check_against_reference,
    reference_results,
    results,
)

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
MASKED = Case(bidirectional=True, lengths=True, resets=True)


@DTYPES
def test_any_options(target, dtype):
    # Triton is slow to interpret, and a kernel is compiled anew for each example.
    slow = target.backend == "triton"
    most_rows = 5 if target.simulated else 20  # `test_awkward_sizes` has more rows than a tile

    @settings(max_examples=12 if slow or target.backend == "cpu" else 40)
    @given(cases(max_steps=4, max_batch=most_rows, max_size=40) if slow else cases())
    def check(case):
        target.check(case, dtype)

    check()


@DTYPES
@pytest.mark.parametrize("hidden", [1, 7, 257])
def test_awkward_sizes(target, dtype, hidden, request):
    if target.simulated and target.backend == "triton":
        request.getfixturevalue("plans_for_tf32")  # which have deeper blocks
    for batch in (1, 3, 17):
        target.check(Case(steps=2, batch=batch, hidden=hidden), dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize("hidden", [40, 136])
def test_half_precision(target, dtype, reset_after, hidden):
    target.check(replace(MASKED, steps=3, hidden=hidden, reset_after=reset_after), dtype)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0)])
def test_nothing_to_compute(target, steps, batch):
    target.check(replace(MASKED, steps=steps, batch=batch, layers=2))


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
        lambda t: t[:, :1].expand_as(t),
        lambda t: t[..., :1].expand_as(t),
        lambda t: t.repeat_interleave(2, -1)[..., 1::2],
    ],
    ids=["batch-major", "feature-major", "one row", "one feature", "strided"],
)
def test_views(target, view):
    for steps, backend in ((5, target.backend), (1, "auto")):
        gru, call = target.build(Case(steps=steps, resets=True))
        gru.backend = backend
        gru.weight_hh_l0.data = gru.weight_hh_l0.data.t().contiguous().t()
        gru.bias_hh_l0.data = gru.bias_hh_l0.data.repeat_interleave(2)[::2]
        check_against_reference(gru, {name: view(value) for name, value in call.items()})


def test_strided_lengths(target):
    gru, call = target.build(MASKED)
    check_against_reference(gru, call | {"lengths": call["lengths"].repeat_interleave(2)[::2]})


@pytest.mark.parametrize("used", [0, 1], ids=["output", "state"])
@pytest.mark.parametrize("wanted", ["input", "hx", "weight_ih_l0", "weight_hh_l0", "bias_hh_l0"])
def test_one_gradient_of_one_result(target, used, wanted):
    gru, call = target.build(MASKED)
    leaf = (call | dict(gru.requires_grad_(False).named_parameters()))[wanted].requires_grad_()
    gradients = []
    for gru.backend in (target.backend, "reference"):
        gradients.append({wanted: torch.autograd.grad(gru(**call)[used].sum(), leaf)[0]})
    assert_same(*gradients)


@GRUS_ALONE
def test_large_inputs_saturate_as_in_torch(target):
    gru, call = target.build(Case(), torch.float32)
    call["input"] = 1e4 * call["input"].sign()
    stock = torch.nn.GRU(4, 7, device=target.device)
    stock.load_state_dict(gru.state_dict())
    assert_same(results(gru, call), results(stock, call), torch.float32)


@pytest.mark.parametrize("hidden", [7, 40])
def test_a_nan_stays_in_its_row_and_ends_at_a_reset(target, hidden):
    gru, call = target.build(Case(steps=6, batch=5, hidden=hidden, resets=True), torch.float32)
    call["input"][2, 1, 0] = torch.nan
    expected = torch.zeros(6, 5, dtype=torch.bool)
    expected[2:, 1] = True
    if "resets" in call:
        call["resets"].zero_()[4] = True
        expected[4:] = False
    found = {name: value.cpu() for name, value in results(gru, call).items()}
    assert torch.equal(found["output"].isnan().all(-1), expected)
    assert found["output"][~expected].isfinite().all()
    assert found["gradient of input"][:, [0, 2, 3, 4]].isfinite().all()


@pytest.mark.parametrize(
    "target",  # cuDNN does not promise it
    on("cpu", "cpu", "stepped", "triton")
    + on("cpu", "cpu", kind="LSTM")
    + on("cuda", "stepped", "triton"),
    indirect=True,
)
def test_results_repeat_bit_for_bit(target):
    steps = 3 if target.simulated else 40
    gru, call = target.build(replace(MASKED, steps=steps, batch=37, hidden=64), torch.float32)
    torch.testing.assert_close(results(gru, call), results(gru, call), rtol=0, atol=0)


@pytest.mark.parametrize(
    "target", on("cpu", "stepped", "cudnn") + on("cpu", "stepped", kind="LSTM"), indirect=True
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize("tokens", [True, False])
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "weights"])
def test_products_have_the_narrow_dtype(target, dtype, reset_after, tokens, autocast):
    case = replace(MASKED, layers=2, reset_after=reset_after, tokens=tokens)
    gru, call = target.build(case, torch.float32 if autocast else dtype)
    with torch.profiler.profile(record_shapes=True) as profile:  # which sees into operators
        found = results(gru, call, torch.autocast("cpu", dtype, enabled=autocast)(gru.forward))
    products = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm")
    events = [e for e in profile.profiler.kineto_results.events() if e.name() in products]
    name = {torch.bfloat16: "c10::BFloat16", torch.float16: "c10::Half"}[dtype]
    assert {event.dtypes()[1] for event in events} == {name}
    assert_same(found, reference_results(gru, call), dtype)


@pytest.mark.parametrize("kind", ["GRU", "projected LSTM"])
def test_the_stepped_loop_adds_up_a_long_calls_gradients_in_float32(kind):
    """In bfloat16, a sum of equal terms stops growing at 256 of them."""
    layer, call = Case(steps=600, batch=1, kind=kind).build("stepped", torch.float32)
    x = call["input"][:1].expand_as(call["input"])
    expected = torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)[0]
    with torch.autocast("cpu", torch.bfloat16):
        found = torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)[0]
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_triton_says_why_it_declines_the_cpu():
    code = "import torch, torchnerv.nn as nn; nn.GRU(2, 3, backend='triton')(torch.zeros(4, 2))"
    assert "needs an NVIDIA GPU" in python("-c", code, check=False, TRITON_INTERPRET=0).stderr
