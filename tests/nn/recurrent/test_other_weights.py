"""Weights that a program puts in the place of a layer's parameters, against torch's layers."""

import copy

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from torchnerv.errors import BackendError
from torchnerv.nn import GRU, LSTM, GRUCell, replace_rnns

NAMES = pytest.mark.parametrize("name", ["GRU", "LSTM", "RNN"])


def twins(name, **options):
    stock = getattr(nn, name)(4, 5, **options)
    return replace_rnns(copy.deepcopy(stock)), stock


def loss_of(results):
    return sum(y.square().sum() for y in tree_leaves(results) if y is not None and y.requires_grad)


def values_and_gradients(layer, x, run=None):
    results = (layer if run is None else run)(x)
    return results, torch.autograd.grad(loss_of(results), list(layer.parameters()))


def halve_the_list(m):
    m._flat_weights = [0.5 * w for w in m._flat_weights]


def halve_an_entry(m):
    m._flat_weights[1] = 0.5 * m.weight_hh_l0


def list_without_an_attribute(m):
    m.raw = m._parameters.pop("weight_hh_l0")
    m._flat_weights[1] = 0.5 * m.raw


def list_after_a_new_parameter(m):
    m.weight_hh_l0 = nn.Parameter(2 * m.weight_hh_l0.detach())
    m(torch.zeros(2, 3, 4))
    halve_the_list(m)


def new_parameter_after_the_list(m):
    halve_the_list(m)
    m.weight_hh_l0 = nn.Parameter(2 * m.weight_hh_l0.detach())


def conversion_after_the_list(m):
    halve_the_list(m)
    m.float()


def conversion_of_a_computed_attribute(m):
    m.raw = m._parameters.pop("weight_hh_l0")
    m.weight_hh_l0 = 0.5 * m.raw
    m.float()


def shadow_a_parameter(m):
    vars(m)["weight_hh_l0"] = 0.5 * m.weight_hh_l0


@NAMES
@pytest.mark.parametrize(
    "change",
    [
        halve_the_list,
        halve_an_entry,
        list_without_an_attribute,
        list_after_a_new_parameter,
        new_parameter_after_the_list,
        conversion_after_the_list,
        conversion_of_a_computed_attribute,
        shadow_a_parameter,
    ],
)
def test_the_list_of_weights_counts_as_in_torch(name, change):
    x, found = torch.randn(3, 3, 4), []
    for layer in twins(name):
        with torch.no_grad():
            layer(x)  # a stream's shortcut must notice the change too
        change(layer)
        with torch.no_grad():
            frames = layer(x), layer(x)
        found.append((frames, values_and_gradients(layer, x)))
    assert_close(*found)


def test_the_list_counts_when_compiled():
    (ours, stock), x = twins("GRU"), torch.randn(3, 3, 4)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_close(compiled(x), stock(x))
    halve_the_list(ours), halve_the_list(stock)
    assert_close(values_and_gradients(ours, x, compiled), values_and_gradients(stock, x))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_the_list_counts_when_exported():
    class Halving(nn.Sequential):
        def forward(self, x):
            self[0]._flat_weights = [0.5 * w for w in self[0].parameters()]
            return self[0](x)

    (ours, stock), x = twins("GRU"), torch.randn(3, 3, 4)
    exported = torch.export.export(Halving(ours), (x,)).module()
    assert_close(values_and_gradients(exported, x), values_and_gradients(Halving(stock), x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_list_counts_when_quantised():
    (ours, stock), x = twins("GRU"), torch.randn(3, 3, 4)
    with torch.no_grad():
        halve_the_list(ours)
        for weight in stock.parameters():
            weight *= 0.5
    found, expected = (quantize_dynamic(nn.Sequential(m), inplace=True) for m in (ours, stock))
    assert_close(found(x), expected(x))


@NAMES
@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("form", ["time_first", "batch_first", "one_step", "packed"])
def test_per_sample_gradients_are_torchs(name, reduction, form):
    # Only for an input that needs a gradient does torch's LSTM have them on a CPU.
    x, found = torch.randn(1 if form == "one_step" else 3, 3, 4, requires_grad=True), []
    x = pack_padded_sequence(x, [3, 2, 2]) if form == "packed" else x
    for layer in twins(name, num_layers=2, bidirectional=True, batch_first=form == "batch_first"):
        layer.weight_hh_l0.requires_grad_(reduction == "sum")
        run = call_for_per_sample_grads(layer, batch_size=3, loss_reduction=reduction)
        loss_of(run(x)).backward(retain_graph=True)
        found.append([p.grad_sample for p in layer.parameters() if p.requires_grad])
    assert_close(*found)


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: GRU(4, 5, reset_after=False, bias="input", **options),
        lambda **options: LSTM(4, 5, proj_size=2, bidirectional=True, **options),
    ],
)
def test_per_sample_gradients_with_ids_lengths_and_resets(make):
    layer, ids = make(dtype=torch.float64), torch.randint(4, (3, 3))
    lengths, resets = torch.tensor([3, 1, 2]), torch.eye(3).bool().flip(0)
    run = call_for_per_sample_grads(layer, batch_size=3)
    loss_of(run(ids, lengths=lengths, resets=resets)).backward()
    layer.backend = "reference"
    for row in range(3):
        alone = layer(ids[:, [row]], lengths=lengths[[row]], resets=resets[:, [row]])
        expected = torch.autograd.grad(loss_of(alone), list(layer.parameters()))
        assert_close([p.grad_sample[row] for p in layer.parameters()], list(expected))


def test_per_sample_gradients_of_a_cell():
    cell, x = GRUCell(4, 5), torch.randn(3, 4)
    loss_of(call_for_per_sample_grads(cell)(x)).backward()
    for row in range(3):
        expected = values_and_gradients(cell, x[row])[1]
        assert_close([p.grad_sample[row] for p in cell.parameters()], list(expected))


def test_what_has_no_per_sample_gradients_says_why():
    x = torch.randn(3, 3, 4)
    with pytest.raises(ValueError, match="bias_gates='z'"):
        call_for_per_sample_grads(GRU(4, 5, bias_gates="z"))(x)
    with pytest.raises(BackendError, match="per-sample gradients"):
        call_for_per_sample_grads(GRU(4, 5, backend="cpu"))(x)
