"""The three layers against what shares no code with them: torch's layers and ONNX's test cases."""

from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map

import torchnerv.nn
from tests.forks import forked_python
from torchnerv.nn import LSTM, RNN

OPTIONS = [("LSTM", {}), ("LSTM", {"proj_size": 3}), ("RNN", {}), ("RNN", {"nonlinearity": "relu"})]
KINDS = pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def twins(name, *arguments, **options):
    modules = []
    for home in (torchnerv.nn, nn):
        torch.manual_seed(3)
        modules.append(getattr(home, name)(*arguments, **options).double())
    return modules


def with_gradients(module, results):
    floats = [x for x in tree_leaves(results) if torch.is_tensor(x) and x.is_floating_point()]
    loss = sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in floats)
    return results, torch.autograd.grad(loss, list(module.parameters()))


def assert_alike(modules, *arguments):
    found = (with_gradients(module, module(*arguments)) for module in modules)
    torch.testing.assert_close(*found, atol=1e-12, rtol=0)


@KINDS
@pytest.mark.parametrize("bias", [True, False])
def test_has_torchs_parameters_and_initialisation(name, options, bias):
    ours, stock = twins(name, 4, 5, 2, bias=bias, bidirectional=True, **options)
    assert list(ours.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(ours.all_weights, stock.all_weights, rtol=0, atol=0)
    assert repr(ours).replace(", nonlinearity='relu'", "") == repr(stock)


@KINDS
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("frames", [(6, 3), (6,), (1, 1), (1,)])
def test_equals_torch(name, options, batch_first, frames):
    both = {"batch_first": batch_first, "bidirectional": frames[0] > 1}
    modules, x = twins(name, 4, 5, 2, **both, **options), torch.randn(*frames, 4).double()
    assert_alike(modules, x)
    assert_alike(modules, x, tree_map(torch.randn_like, modules[1](x)[1]))


@KINDS
def test_packed_sequences(name, options):
    modules, x = twins(name, 3, 6, 2, bidirectional=True, **options), torch.randn(5, 4, 3).double()
    packed = pack_padded_sequence(x, [2, 5, 1, 3], enforce_sorted=False)
    assert_alike(modules, packed, tree_map(torch.randn_like, modules[1](x)[1]))


@KINDS
def test_lengths_and_resets_equal_torch_on_each_piece(name, options):
    (ours, stock), x = twins(name, 3, 6, 2, **options), torch.randn(9, 1, 3).double()
    resets = torch.isin(torch.arange(9), torch.tensor([2, 3, 8]))[:, None]
    pieces = [stock(x[start:stop]) for start, stop in pairwise([0, 2, 3, 7])]
    padding = x.new_zeros(2, 1, ours.proj_size or 6)
    expected = torch.cat([*(y for y, _ in pieces), padding]), pieces[-1][1]
    torch.testing.assert_close(
        with_gradients(ours, ours(x, lengths=[7], resets=resets)), with_gradients(stock, expected)
    )


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("name", ["GRU", "LSTM", "RNN"])
def test_complex_weights(name, steps):
    ours, stock = (getattr(home, name)(3, 4, dtype=torch.cdouble) for home in (torchnerv.nn, nn))
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(steps, 2, 3, dtype=torch.cdouble)
    torch.testing.assert_close(ours(x), stock(x))


@pytest.mark.parametrize("frames", [(1, 1), (4, 2), (4,)])
def test_an_lstms_state_is_two_tensors_of_its_own(frames):
    _, state = LSTM(3, 4)(torch.randn(*frames, 3))
    assert type(state) is tuple
    assert all(x.is_contiguous() and not x.detach_().requires_grad for x in state)


@pytest.mark.parametrize(
    ("hx", "error", "message"),
    [
        (torch.zeros(2, 2, 5), TypeError, "a pair of tensors"),
        ((torch.zeros(2, 2, 3),), TypeError, "a pair of tensors"),
        ((torch.zeros(2, 2, 3), None), TypeError, "c_0 must be one tensor"),
        ((torch.zeros(2, 2, 5),) * 2, ValueError, r"h_0 must have shape \[2, 2, 3\]"),
        ((torch.zeros(2, 2, 3),) * 2, ValueError, r"c_0 must have shape \[2, 2, 5\]"),
    ],
)
def test_a_wrong_state(hx, error, message):
    with pytest.raises(error, match=message):
        LSTM(4, 5, 2, proj_size=3)(torch.zeros(3, 2, 4), hx)


@pytest.mark.parametrize(
    ("kind", "option"),
    [(LSTM, {"proj_size": 5}), (LSTM, {"proj_size": -1}), (RNN, {"nonlinearity": "gelu"})],
)
def test_a_wrong_option_is_named(kind, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        kind(4, 5, **option)


def check_torchs_own_samples():
    from torch.testing._internal.common_modules import module_db

    for name in ("GRU", "LSTM", "RNN", "GRUCell"):
        (info,) = (entry for entry in module_db if entry.module_cls is getattr(nn, name))
        samples = info.module_inputs_func(
            info, device="cpu", dtype=torch.float64, requires_grad=False, training=False
        )
        assert samples
        for sample in samples:
            made, given = sample.constructor_input, sample.forward_input
            assert not given.kwargs
            assert_alike(twins(name, *made.args, **made.kwargs), *given.args)


def test_torchs_own_samples():
    """In a process of its own, since importing them freezes torch's flags."""
    forked_python("-c", f"import {__name__} as tests; tests.check_torchs_own_samples()")


def onnx_cases():
    node = pytest.importorskip("onnx.backend.test.case.node")
    from onnx.backend.test.case.node import gru, lstm, rnn  # noqa: F401 (they list their cases)

    return [case for case in node._NodeTestCases if case.model.graph.node[0].op_type in ORDERS]


ORDERS = {"GRU": (1, 0, 2), "LSTM": (0, 2, 3, 1), "RNN": (0,)}  # torch's gates among ONNX's


def test_onnxs_node_tests():
    from onnx.helper import get_attribute_value

    checked = set()
    for case in onnx_cases():
        (node,), (inputs, outputs) = case.model.graph.node, case.data_sets[0]
        attributes = {a.name: get_attribute_value(a) for a in node.attribute}
        given = dict(zip(filter(None, node.input), map(torch.from_numpy, inputs), strict=True))
        if "P" in given:  # peepholes, which torch's LSTM lacks too
            continue
        direction, first = attributes.get("direction", b"forward"), bool(attributes.get("layout"))
        own = (
            {"reset_after": attributes.get("linear_before_reset", 0)}
            if node.op_type == "GRU"
            else {}
        )
        layer = getattr(torchnerv.nn, node.op_type)(
            given["X"].shape[2],
            attributes["hidden_size"],
            bias="B" in given,
            batch_first=first,
            bidirectional=direction == b"bidirectional",
            **own,
        )
        order = ORDERS[node.op_type]
        for k, parameters in enumerate(layer.all_weights):
            values = given["W"][k], given["R"][k], *(given["B"][k].chunk(2) if "B" in given else ())
            for parameter, value in zip(parameters, values, strict=True):
                parameter.data = torch.cat([value.chunk(len(order))[gate] for gate in order])
        time = [int(first)] * (direction == b"reverse")
        output, state = layer(given["X"].flip(time))
        output = output.flip(time).unflatten(2, (-1, layer.hidden_size))
        found = [x.transpose(0, 1) if first else x for x in tree_leaves(state)]
        found.insert(0, output if first else output.transpose(1, 2))
        named = [x for x, name in zip(found, node.output, strict=False) if name]
        torch.testing.assert_close(named, [*map(torch.from_numpy, outputs)], msg=case.name)
        checked.add(node.op_type)
    assert checked == ORDERS.keys()
