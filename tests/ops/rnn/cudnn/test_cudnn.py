"""What is particular to the cuDNN backend. Without a GPU, torch's CPU layers stand in for cuDNN."""

import copy
import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence

from tests.ops.rnn.conftest import BUILTINS, on
from tests.rnn_case import (
    Case,
    assert_same,
    cases,
    check_against_reference,
    reference_results,
    results,
)
from torchnerv.nn import GRU, GRUCell
from torchnerv.ops.rnn import dispatch
from torchnerv.ops.rnn.cudnn import run, support

TARGETS = [
    target
    for device in ("cpu", "cuda")
    for kind in ("GRU", "projected LSTM", "relu RNN")
    for target in on(device, "cudnn", kind=kind)
]
pytestmark = [
    pytest.mark.parametrize("target", TARGETS, indirect=True),
    pytest.mark.filterwarnings("error:RNN module weights"),
]
STACK = Case(layers=2, bidirectional=True)


@pytest.fixture
def storages(target, monkeypatch):
    """Where the weights of each call of torch's layers lay."""
    seen = []

    def spy(function, *arguments):
        tensors = [argument for argument in arguments if isinstance(argument, list)][-1]
        seen.extend({tensor.untyped_storage().data_ptr() for tensor in tensors})
        return function(*arguments)

    for name in BUILTINS:
        monkeypatch.setattr(torch, name, partial(spy, getattr(torch, name)))
    return seen


def assert_not_copied(gru, call, storages):
    storages.clear()
    check_against_reference(gru, call)
    assert set(storages) == {gru.weight_hh_l0.untyped_storage().data_ptr()}
    assert "copies" not in gru.explain(**call)


@pytest.mark.parametrize(
    "case",
    [
        STACK,
        replace(STACK, bias=False),
        replace(STACK, bias="input", tokens=True),
        replace(STACK, bias_gates="rn"),
        replace(STACK, lengths=True),
        Case(lengths=True),
        replace(STACK, lengths=True, resets=True, tokens=True),
    ],
)
def test_no_call_copies_the_weights(target, storages, case):
    gru, call = target.build(case)
    if case.lengths and (case.layers > 1 or "LSTM" in target.kind):
        call["lengths"] = call["lengths"].cpu()
    assert_not_copied(gru, call, storages)


@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, lambda gru: pickle.loads(pickle.dumps(gru)), lambda gru: gru.float().double()],
    ids=["deepcopy", "pickle", "to"],
)
def test_copies_and_conversions_have_their_own_buffer(target, storages, change):
    gru, call = target.build(replace(STACK, bias="input"))
    assert_not_copied(change(gru), call, storages)
    assert_not_copied(gru, call, storages)


def test_assigned_weights_are_moved_into_a_buffer(target, storages):
    gru, call = target.build(STACK)
    gru.load_state_dict({name: 2 * value for name, value in gru.state_dict().items()}, assign=True)
    assert_not_copied(gru, call, storages)


def test_training_keeps_the_buffer_and_its_absent_biases(target, storages):
    gru, call = target.build(replace(STACK, bias="input", bias_gates="z"))
    optimizer, address = torch.optim.AdamW(gru.parameters(), 0.1), gru.weight_hh_l0.data_ptr()
    for _ in range(2):
        gru(call["input"], gru(**call)[1])[0].sum().backward()
        optimizer.step()
    assert gru.to(target.device).weight_hh_l0.data_ptr() == address
    assert_not_copied(gru, call, storages)


def test_a_replaced_parameter_is_used_and_leaves_the_old_one_alone(target, storages):
    gru, call = target.build(STACK)
    old, values = gru.bias_hh_l1, gru.bias_hh_l1.detach().clone()
    gru.bias_hh_l1 = torch.nn.Parameter(values + 1)
    assert "until you call flatten_parameters()" in gru.explain(**call)
    check_against_reference(gru, call)
    assert torch.equal(old, values)
    gru.flatten_parameters()
    assert_not_copied(gru, call, storages)


@pytest.mark.parametrize("route", ["packed", "layer by layer"])
@settings(max_examples=30)
@given(case=cases(max_size=12, lengths=True, resets=False))
def test_both_ways_with_lengths(target, monkeypatch, route, case):
    gru, call = target.build(case)
    if route == "packed":
        call["lengths"] = call["lengths"].cpu()
    elif target.simulated:  # as if the lengths were on a GPU
        monkeypatch.setattr(run, "masks_known", lambda call: False)
    check_against_reference(gru, call)


def test_packed_sequences(target, storages):
    gru, call = target.build(STACK)
    found = []

    def packed(input, hx):
        output, h_n = gru(pack_padded_sequence(input, [2, 5, 3], enforce_sorted=False), hx)
        return output.data, h_n

    for gru.backend in ("cudnn", "reference"):
        found.append(results(gru, call, packed))
    assert_same(*found)
    assert storages == [gru.weight_hh_l0.untyped_storage().data_ptr()]


def test_a_large_vocabulary_is_looked_up(target):
    gru, call = target.build(replace(STACK, inputs=50_000, tokens=True, lengths=True))
    check_against_reference(gru, call)
    assert gru.explain(**call).endswith("It copies the weights, to look the ids up")


def test_dropout(target):
    gru = GRU(4, 5, 2, dropout=0.5, backend="cudnn", device=target.device)
    x = torch.randn(6, 3, 4, device=target.device)
    with torch.no_grad():
        assert not torch.allclose(gru(x)[0], gru(x)[0])
    check_against_reference(gru.eval(), {"input": x})


def test_the_cell(target):
    cell = GRUCell(4, 5, "input", backend="cudnn", device=target.device)
    x = torch.randn(3, 4, device=target.device)
    found, cell.backend = cell(x), "reference"
    torch.testing.assert_close(found, cell(x))


@pytest.mark.parametrize("options", [{}, {"reset_after": False}, {"tokens": True}], ids=str)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["autocast", "bfloat16"])
def test_a_loop_of_steps_keeps_no_weights_for_each(target, weights, options):
    case = Case(steps=20, batch=2, inputs=128, hidden=128, resets=True, **options)
    gru, call = case.build(dtype=weights, device=target.device)
    h, kept = call["hx"], {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        torch.autocast(target.device, torch.bfloat16, enabled=weights == torch.float32),
    ):
        for x, resets in zip(call["input"], call["resets"], strict=True):
            _, h = gru(x[None], h, resets=resets[None])
    assert sum(kept.values()) < 3 * sum(parameter.nbytes for parameter in gru.parameters())
    assert_same({"h_n": h}, {"h_n": reference_results(gru, call)["h_n"]}, torch.bfloat16)


def test_what_auto_picks_on_a_gpu(target, monkeypatch):
    monkeypatch.setattr(dispatch, "_FASTEST_FIRST", {"cpu": dispatch._ON_ACCELERATORS})
    gru, call = replace(STACK, lengths=True, tokens=True, bias=False).build(device=target.device)
    assert gru.explain(**call).startswith("cudnn: ")
    with torch.backends.cudnn.flags(enabled=False):
        assert (
            gru.explain(**call) == "stepped: not cudnn, because torch.backends.cudnn.enabled is off"
        )
    gru, call = Case(reset_after=False).build(device=target.device)
    assert gru.explain(**call) == "stepped: not cudnn, because cuDNN has no reset_after=False"
    check_against_reference(gru, call)
    gru.backend = "cudnn"
    with pytest.raises(RuntimeError, match="cuDNN has no reset_after=False"):
        gru(**call)

    gru, call = Case(resets=True).build(dtype=torch.float32, device=target.device)
    call["resets"] = call["resets"].cpu()
    assert gru.explain(**call).startswith("cudnn: ")
    monkeypatch.setattr(support, "_dtypes", lambda device: (torch.float32,))
    with torch.autocast(target.device, torch.bfloat16):
        assert gru.explain(**call).startswith("stepped: not cudnn, because this cuDNN does not")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@settings(max_examples=60)
@given(
    case=cases(max_batch=5, max_size=6, resets=True),
    where=st.sampled_from(["nowhere", "at the first step", "at every step", "anywhere"]),
)
def test_resets_take_one_call(target, storages, dtype, case, where):
    gru, call = target.build(replace(case, batch_first=False), dtype)
    if where == "at every step":
        call["resets"][:] = True
    elif where != "anywhere":
        call["resets"][int(where != "nowhere") :] = False
    check_against_reference(gru, call)
    storages.clear()
    gru(**call)
    assert len(storages) <= (1 if call.get("lengths", torch.ones(1)).any() else len(call["hx"]))


def test_a_reset_discards_a_state_that_is_nan(target):
    gru, call = target.build(Case(resets=True))
    call["hx"][:], call["resets"][0] = torch.nan, True
    for later in (True, False):
        call["resets"][2] = later
        call["resets"][[1, 3, 4]] = False
        assert all(value.isfinite().all() for value in results(gru, call).values())


@pytest.mark.parametrize("masks", ["", "lengths", "lengths resets"])
def test_dropout_is_torchs_own(target, masks):
    """So a seed repeats it, a checkpoint restores it, and it has second derivatives."""
    gru, call = target.build(replace(STACK, layers=3, **dict.fromkeys(masks.split(), True)))
    gru.dropout, found = 0.4, []
    assert gru.explain(**call).endswith("with torch's dropout between them")
    for gru.backend in ("cudnn", "reference"):
        torch.manual_seed(1)
        first = results(gru, call)
        (gradient,) = torch.autograd.grad(gru(**call)[0].sum(), gru.weight_hh_l0, create_graph=True)
        (second,) = torch.autograd.grad(gradient.square().sum(), gru.weight_hh_l1)
        found.append(first | {"second": second})
    assert_same(*found)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_the_operator_takes_resets(target, bidirectional):
    gru, call = target.build(Case(9, 5, lengths=True, resets=True, bidirectional=bidirectional))
    torch.compiler.reset()
    compiled = torch.compile(gru, fullgraph=True, backend="aot_eager")
    assert_same(results(gru, call, compiled), reference_results(gru, call))
