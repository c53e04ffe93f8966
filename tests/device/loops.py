"""Time loops on the stand-in device. `test_stand_in.py` runs these in a process of their own."""

import copy
from functools import partial

import pytest
import stand_in
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import written
from tests.compiler.backends.triton.steps import KINDS, cell
from tests.compiler.frontend.lowering.test_operations import ON_GPUS
from tests.device.cases import BLOCKS, DEVICE, waiting
from tests.loops.cases import (
    by_hand,
    call_of,
    check,
    compare,
    leaf,
    looped,
    outcome,
    plain,
    tensors,
)
from torchnerv import fuse, scan
from torchnerv.compiler.frontend.lowering.operations import OPERATIONS
from torchnerv.data import SequenceBuffer, ShuffleBuffer
from torchnerv.nn import GRU

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("error::torchnerv.errors.FusionWarning")


@pytest.fixture(autouse=True)
def _on_the_device():
    with torch.device(DEVICE):
        yield


def both_passes(step, init, xs, weights, **options):
    ys = tensors(scan(step, init, xs, **options))
    torch.autograd.grad(ys, [xs, *weights], [y.detach() for y in ys])


@pytest.mark.parametrize("kind", KINDS)
def test_launches_do_not_grow_and_only_the_check_waits(kind):
    (step, width, weights), found = cell(kind), []
    for steps in (12, 12, 17, 17):  # a call of a new length captures its graphs
        arguments = step, leaf(2, width), leaf(steps, 2, width), weights
        masks = {"lengths": torch.tensor([steps, 3]), "resets": torch.rand(steps, 2) < 0.2}
        with waiting(0 if found else 4):
            both_passes(*arguments, **masks)
        found.append(+stand_in.launches)
    assert found[1] == found[3]
    assert found[3]["graph"] == 2 * (kind == "graph")
    assert found[3]["triton"] >= 2


def test_the_launches_of_a_split_step_do_not_grow_and_it_does_not_wait():
    encoder, found = nn.Sequential(nn.Conv1d(1, 2, 2), nn.Flatten()).double(), []

    def step(h, x):
        h = (0.5 * h + encoder(x)).tanh()
        return h, (h - h.mean(0)).i0()

    compare(step, leaf(2, 4), leaf(40, 2, 1, 3), encoder.parameters(), backend="auto")
    for steps in (40, 60):
        arguments = step, leaf(2, 4), leaf(steps, 2, 1, 3), [*encoder.parameters()]
        with waiting(0):
            both_passes(*arguments)
        found.append(+stand_in.launches)
    assert found[0] == found[1]
    assert found[0]["triton"] == 2


def test_a_graph_serves_shorter_calls_with_other_tensors():
    for steps in (18, 17):
        step, width, weights = cell("graph")
        compare(step, leaf(1, width), leaf(steps, 1, width), weights, "triton", reverse=steps < 18)


def test_a_test_in_python_waits_once_for_all_the_kernels_steps():
    def step(h, x):
        return (h := (h + x).tanh() if (x < 40).all() else h), h

    found = []
    for steps in (30, 30, 60):
        xs = leaf(steps, 2, 3)
        stand_in.waits.clear()
        both_passes(step, xs[0], xs, [])
        found.append(
            sorted(name.rpartition("/")[2].split(":")[0] for name in stand_in.waits.elements())
        )
    assert found[1] == found[2]
    assert found[2].count("assumptions.py") == 1


@pytest.mark.parametrize("backend", ["stepped", "triton"])
def test_a_network_where_the_device_is_the_default(backend):
    net = looped(plain, delay=-2, backend=backend)
    check(net, call_of(net, lengths=True, resets=True))


def test_a_layer_and_the_buffers_where_the_device_is_the_default():
    gru, options = GRU(5, 4, 2), {"batch_size": 3, "device": DEVICE}
    with waiting(0):
        for batch in SequenceBuffer(BLOCKS, chunk_size=20, **options):
            gru(batch["inputs"], lengths=[20, 9, 1], resets=batch["resets"])
        assert len(list(ShuffleBuffer(BLOCKS, buffer_size=64, **options))) == 100


def attention(query, key, value, bias, _, dropout_p=0.0, is_causal=False, *, scale=None):
    y = F.scaled_dot_product_attention(query, key, value, bias, dropout_p, is_causal, scale=scale)
    return y, *(y.new_empty(0) for _ in range(3))


def batch_norm(x, gain, bias, mean, variance, *rest):
    return *aten.native_batch_norm(x, gain, bias, mean, variance, *rest), x.new_empty(0).byte()


def attention_backward(d_y, query, key, value, bias, *_, scale):
    function = partial(F.scaled_dot_product_attention, scale=scale)
    given = query, key, value, bias
    return stand_in._pulled_back(lambda *x: [function(*x)], given, [(0, d_y)])


_ON_CPU = torch.library.Library("aten", "IMPL")
_ON_CPU.impl("_scaled_dot_product_efficient_attention", attention, "CPU")
_ON_CPU.impl("_scaled_dot_product_efficient_attention_backward", attention_backward, "CPU")
_ON_CPU.impl("cudnn_batch_norm", batch_norm, "CPU")

# A step with each operator, and one without. They take h and x [2, 3, 4, 4], and w [3, 4, 4].
STEPS = {
    "_scaled_dot_product_efficient_attention": [
        lambda h, x, w, f=f: f(h, x, x * w, x.sin(), True, 0.0, False, scale=0.3)[0]
        for f in (aten._scaled_dot_product_efficient_attention, attention)
    ],
    "cudnn_batch_norm": [
        lambda h, x, w, f=f: f(h + x, *w[0, :2, :3], *w[1, :2, :3].detach().exp(), False, 0, 0.1)[0]
        for f in (aten.cudnn_batch_norm, batch_norm)
    ],
}
CELLS = {"_thnn_fused_lstm_cell": nn.LSTMCell, "_thnn_fused_gru_cell": nn.GRUCell}


def test_every_entry_for_a_gpu_is_tried():
    assert {*STEPS, *CELLS, "native_dropout"} == ON_GPUS


@pytest.fixture
def entry_is_used(name, monkeypatch):
    entry, used = OPERATIONS[name], []
    monkeypatch.setitem(OPERATIONS, name, lambda *a, **k: used.append(1) or entry(*a, **k))
    yield
    assert used


@pytest.mark.usefixtures("entry_is_used")
@pytest.mark.parametrize("name", STEPS)
def test_an_entry(name):
    init, xs, w = leaf(2, 3, 4, 4), leaf(4, 2, 3, 4, 4), leaf(3, 4, 4)
    found = [
        outcome(run, lambda h, x, f=f: (f(h, x, w), h), init, xs, [w], backend="triton")
        for run, f in zip((scan, by_hand), STEPS[name], strict=True)
    ]
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


@pytest.mark.usefixtures("entry_is_used")
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("name", CELLS)
def test_torchs_cells(name, bias):
    found, own = [], CELLS[name](3, 5, bias, dtype=torch.float64)
    init, xs = leaf(2, 2, 5), leaf(4, 2, 3)
    for run, device in ((scan, DEVICE), (by_hand, "cpu")):  # the host has torch's own formulas
        first, frames = (x.detach().to(device).requires_grad_() for x in (init, xs))
        first = tuple(first) if "lstm" in name else first[0]
        weights = list(own.to(device).parameters())
        found.append(
            outcome(run, lambda h, x: (own(x, h), h), first, frames, weights, backend="triton")
        )
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9, check_device=False)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_torchs_layers_are_recorded_as_their_cells(kind):
    found, own = [], kind(3, 5, 2, dtype=torch.float64)
    init, xs = leaf(2, 2, 4, 5), leaf(4, 1, 4, 3)
    for run, device in ((scan, DEVICE), (by_hand, "cpu")):
        first, frames = (x.detach().to(device).requires_grad_() for x in (init, xs))
        first = tuple(first) if kind is nn.LSTM else first[0]
        weights = list(own.to(device).parameters())
        found.append(
            outcome(run, lambda h, x: own(x, h)[::-1], first, frames, weights, backend="triton")
        )
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9, check_device=False)


@pytest.mark.usefixtures("entry_is_used")
@pytest.mark.parametrize("name", ["native_dropout"])
def test_dropout(name):
    xs = leaf(5, 3, 200)
    _, (ys, kept) = scan(
        lambda _, x: (None, aten.native_dropout(x, 0.2, True)), None, xs, backend="triton"
    )
    torch.testing.assert_close(ys, xs * kept / 0.8)
    torch.testing.assert_close(torch.autograd.grad(ys.sum(), xs)[0], kept.double() / 0.8)
    assert kept.double().mean().item() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("name", ["advantages", "resonator"])
def test_the_launches_of_unchanged_code_do_not_grow_and_it_does_not_wait(name):
    found = []
    for steps in (24, 40):
        model, arguments = written.MODELS[name](steps=steps, batch=2)
        fused, expected = fuse(copy.deepcopy(model)), model(*arguments)
        fused(*arguments)  # which checks its kernel
        with waiting(0):
            result = fused(*arguments)
        found.append(+stand_in.launches)
        torch.testing.assert_close(result.cpu(), expected.cpu())
    assert found[0] == found[1]
    assert found[0]["triton"] >= 1
