import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence

from tests.helpers import python
from tests.rnn_case import Case, assert_same, cases, check_against_reference, results
from torchnerv.nn import GRU

BACKENDS = pytest.mark.parametrize("backend", ["auto", "reference"])


def twins(*arguments, **options):
    modules = []
    for kind in (GRU, torch.nn.GRU):
        torch.manual_seed(3)
        modules.append(kind(*arguments, **options, dtype=torch.float64))
    return modules


@pytest.mark.parametrize("bias", [True, False])
def test_has_torchs_parameters_and_initialisation(bias):
    ours, stock = twins(4, 5, 2, bias, bidirectional=True)
    assert list(ours.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(ours.all_weights, stock.all_weights, rtol=0, atol=0)
    assert repr(ours) == repr(stock)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("frames", [(6, 3), (6,), (1, 1), (1,)])
def test_equals_torch(batch_first, frames):
    ours, stock = twins(4, 5, 3, batch_first=batch_first, bidirectional=frames[0] > 1)
    call = {"input": torch.randn(*frames, 4).double()}
    assert_same(results(ours, call), results(stock, call))
    call["hx"] = torch.randn_like(stock(**call)[1])
    assert_same(results(ours, call), results(stock, call))


@pytest.mark.parametrize("lengths", [[5, 3, 3, 1], [2, 5, 1, 3]])
def test_packed_sequences(lengths):
    call = {"input": torch.randn(5, 4, 3).double(), "hx": torch.randn(4, 4, 6).double()}
    found = []
    for module in twins(3, 6, 2, batch_first=True, bidirectional=True):

        def run(input, hx, module=module):
            packed = pack_padded_sequence(input, lengths, enforce_sorted=lengths[0] == 5)
            output, h_n = module(packed, hx)
            torch.testing.assert_close(output[1:], packed[1:])
            return output.data, h_n

        found.append(results(module, call, run))
    assert_same(*found)


def test_packed_token_ids():
    gru, ids, lengths = GRU(5, 3), torch.randint(5, (4, 2)), [2, 4]
    _, h_n = gru(pack_padded_sequence(ids, lengths, enforce_sorted=False))
    torch.testing.assert_close(h_n, gru(ids, lengths=lengths)[1])


@pytest.mark.parametrize("steps", [1, 6])
def test_dropout_acts_between_layers_in_training_alone(steps):
    ours, stock = twins(4, 5, 3, dropout=0.5)
    x = torch.randn(steps, 3, 4).double()
    outputs = []
    for module in (ours, stock):
        torch.manual_seed(1)
        outputs.append(module(x))
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(ours.eval()(x), stock.eval()(x))
    assert not torch.allclose(ours(x)[0], outputs[0][0])


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"bias": "input"}, {"bias_ih_l0": 15}),
        ({"bias_gates": "z"}, {"bias_ih_l0": 5, "bias_hh_l0": 5}),
        ({"bias": "input", "bias_gates": "nr"}, {"bias_ih_l0": 10}),
        ({"bias_gates": ""}, {}),
    ],
)
def test_an_absent_bias_is_no_parameter(options, sizes):
    found = {k: len(v) for k, v in GRU(4, 5, **options).state_dict().items() if "bias" in k}
    assert found == sizes


@settings(max_examples=40)
@given(cases(bidirectional=False, batch_first=False), st.integers(0, 9))
def test_two_chunks_equal_one_call(case, cut):
    gru, call = case.build()
    cut = min(cut, case.steps)

    def chunked(input, hx, lengths=None, resets=None):
        outputs = []
        for start, stop in ((0, cut), (cut, case.steps)):
            output, hx = gru(
                input[start:stop],
                hx,
                lengths=None if lengths is None else lengths.clamp(start, stop) - start,
                resets=None if resets is None else resets[start:stop],
            )
            outputs.append(output)
        return torch.cat(outputs), hx

    assert_same(results(gru, call, chunked), results(gru, call))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32])
def test_resets_of_any_dtype(dtype):
    gru, call = Case(resets=True).build()
    torch.testing.assert_close(gru(**call | {"resets": call["resets"].to(dtype)}), gru(**call))


@BACKENDS
@pytest.mark.parametrize("form", [list, torch.tensor, lambda v: torch.tensor(v).int()])
def test_padding_is_never_read(backend, form):
    gru, call = Case(steps=3, bidirectional=True).build(backend)
    call["input"][:, 1] = call["input"][2, 2] = torch.nan
    found = results(gru, call, lambda **call: gru(**call, lengths=form([3, 0, 2])))
    assert all(value.isfinite().all() for value in found.values())
    assert torch.equal(found["h_n"][:, 1], call["hx"][:, 1])
    for name in ("output", "gradient of input"):
        assert found[name].ne(0).all(-1).tolist() == [[1, 0, 1], [1, 0, 1], [1, 0, 0]]


@BACKENDS
@pytest.mark.parametrize(
    ("steps", "batch", "lengths"),
    [(0, 3, None), (4, 0, None), (1, 0, None), (4, 0, []), (4, 2, [0, 0])],
)
def test_nothing_to_compute(backend, steps, batch, lengths):
    gru, call = Case(steps, batch, layers=2).build(backend)
    output, h_n = gru(**call, lengths=lengths)
    assert torch.equal(output, torch.zeros(steps, batch, 7))
    assert torch.equal(h_n, call["hx"])
    output.sum().backward()  # DDP needs a gradient for every parameter
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in gru.parameters())


@pytest.mark.parametrize("steps", [1, 20])
@pytest.mark.parametrize("change", ["optimizer", "data", "state_dict"])
def test_the_next_call_uses_new_weights(steps, change):
    gru, call = Case(steps=steps).build()
    with torch.inference_mode():
        before = gru(**call)[0]
    if change == "optimizer":
        gru(**call)[0].sum().backward()
        torch.optim.SGD(gru.parameters(), 0.1).step()
    elif change == "data":
        gru.weight_hh_l0.data.mul_(2)
    else:
        gru.load_state_dict(GRU(4, 7).state_dict())
    assert not torch.allclose(gru(**call)[0], before)
    check_against_reference(gru, call)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda gru: pickle.loads(pickle.dumps(gru))])
def test_copies_after_a_training_step(clone):
    gru, call = Case(bias_gates="z", reset_after=False, layers=2).build()
    expected = results(gru, call)
    other = clone(gru)
    gru.reset_parameters()
    assert_same(results(other, call), expected)


def test_parametrized_weights():
    gru, call = Case().build()
    expected = gru(**call)
    torch.nn.utils.parametrizations.weight_norm(gru, "weight_hh_l0")
    torch.testing.assert_close(gru(**call), expected)
    gru(**call)[0].sum().backward()
    assert all(parameter.grad.any() for parameter in gru.parameters())


def test_the_meta_device_gives_shapes():
    output, h_n = GRU(4, 5, device="meta")(torch.empty(6, 3, 4, device="meta"), lengths=[1, 2, 3])
    assert (output.shape, h_n.shape, output.device.type) == ((6, 3, 5), (1, 3, 5), "meta")


@BACKENDS
def test_token_ids_are_checked(backend):
    gru = GRU(256, 3, backend=backend)
    ids = torch.tensor([0, 255], dtype=torch.uint8)
    torch.testing.assert_close(gru(ids), gru(torch.eye(256)[[0, 255]]))
    for wrong in (256, -1):
        with pytest.raises(IndexError, match=f"token id {wrong} is outside"):
            gru(torch.tensor([0, wrong]))


X = torch.zeros(3, 2, 4)


@BACKENDS
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"lengths": [4, 0]}, ValueError, "length 4 is outside 0 to 3"),
        ({"lengths": [-1, 2]}, ValueError, "length -1 is outside"),
        ({"lengths": [3]}, ValueError, "each of 2 rows"),
        ({"lengths": [3.0, 1.5]}, TypeError, "must be integers"),
        ({"resets": torch.zeros(2, 3)}, ValueError, "time and batch are swapped"),
        ({"resets": torch.zeros(3, 1)}, ValueError, r"\[3, 2\], got \[3, 1\]"),
        ({"hx": torch.zeros(1, 1, 5)}, ValueError, r"hx must have shape \[1, 2, 5\]"),
        ({"hx": (X, X)}, TypeError, "one tensor"),
        ({"input": X[..., :3]}, ValueError, "input_size=4"),
        ({"input": X[None]}, ValueError, "must have 3 axes"),
        ({"input": X.double()}, ValueError, "convert one"),
        ({"input": X.long()}, ValueError, "convert them to floats"),
        ({"input": X.to("meta")}, ValueError, "is on meta"),
        ({"input": pack_padded_sequence(X, [3, 1]), "lengths": [3, 1]}, ValueError, "neither"),
    ],
)
def test_a_wrong_call(backend, call, error, message):
    with pytest.raises(error, match=message):
        GRU(4, 5, backend=backend)(**{"input": X} | call)


@pytest.mark.parametrize(
    "option",
    [
        {"hidden_size": 0},
        {"input_size": 2.0},
        {"num_layers": 0},
        {"bias": "hidden"},
        {"bias_gates": "rr"},
        {"bias_gates": "u"},
        {"dropout": 1.5},
        {"backend": "fast"},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        GRU(**{"input_size": 4, "hidden_size": 5} | option)


def test_explain():
    gru = GRU(4, 5)
    assert gru.explain(X, lengths=[3, 1]).startswith("cpu: ")
    assert gru.explain(X[:1]).startswith("torch: ")
    with torch.no_grad():
        assert gru.explain(X[:1]).endswith("in one native call")
    said = []
    torch.func.vmap(lambda x: (said.append(gru.explain(x)), x)[1])(X)
    assert said[0].startswith("reference: ")
    assert "torch.func" in said[0]


def test_a_named_backend_is_never_swapped():
    with pytest.raises(RuntimeError, match=r'backend="cpu" cannot serve this call: torch\.func'):
        torch.func.vmap(GRU(4, 5, backend="cpu"))(X)
    with pytest.raises(RuntimeError, match='backend="cudnn" cannot serve this call'):
        GRU(4, 5, backend="cudnn")(X)


def test_importing_loads_nothing_else_heavy():
    code = "import sys, torch; a = {*sys.modules}; import torchnerv.nn; print(*{*sys.modules} - a)"
    loaded = python("-c", code).stdout.split()
    assert "torchnerv.nn.gru" in loaded
    heavy = ("lightning", "hydra", "llvmlite", "triton", "torch._dynamo")
    assert not [name for name in loaded if name.startswith(heavy)]
