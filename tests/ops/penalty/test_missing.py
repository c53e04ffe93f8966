"""A `Conv2d` with `dot` trains with its penalty, or not at all."""

import io
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.nn.test_conv import step, two_layers
from torchnerv.errors import UserError
from torchnerv.nn import Conv2d, collect_penalties

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def refused(cure="collect_penalties"):
    return pytest.raises(UserError, match=f"dot=0.5 would be trained without its penalty.*{cure}")


def example():
    return torch.randn(2, 2, 4, 4).double()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
        lambda model: lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    ],
    ids=["eager", "checkpoint", "reentrant", "compiled"],
)
def test_without_a_collector_only_the_backward_pass_is_refused(wrap):
    model, x = two_layers(), example()
    assert_close(output := wrap(model)(x), step(model, x)[0])
    with refused():
        output.relu_().sum().backward()


def test_gradients_that_train_nothing_pass():
    model, x = two_layers(), example().requires_grad_()
    with collect_penalties(model):
        expected = torch.autograd.grad(model(x).sum(), x)
    assert_close(torch.autograd.grad(model(x).sum(), x), expected)
    model.eval()(x).sum().backward()


def test_a_frozen_layers_penalty_would_train_those_before_it():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), Conv2d(2, 2, 1, dot=0.5).requires_grad_(False))
    with refused():
        model.double()(example()).sum().backward()


def test_under_torch_func():
    layer, x = Conv2d(2, 2, 1, dot=0.5).double(), example()
    with refused():
        torch.func.grad(lambda own: functional_call(layer, own, x).sum())(layer.state_dict())
    assert_close(output := torch.vmap(layer)(x), layer(x))
    with refused():
        output.sum().backward()
    assert_close(torch.func.jvp(layer, (x,), (x,))[1], layer(x) - layer(0 * x))


def exported(model, x, strict=False):
    torch.export.save(torch.export.export(model, (x,), strict=strict), file := io.BytesIO())
    return torch.export.load(file).module()


def traced(model, x):
    return torch.jit.trace(model, x, check_trace=False)  # which would collect without gradients


@pytest.mark.parametrize("record", [exported, traced])
@pytest.mark.parametrize("collecting", [False, True])
def test_a_graph_without_the_penalty_runs_but_does_not_train(record, collecting):
    model, x = two_layers(), example()
    with collect_penalties(model) if collecting else nullcontext():
        graph = record(model, x)
    assert_close(output := graph(x), model(x))
    with refused("returns the total"):
        output.sum().backward()
    assert "torchnerv" not in str(torch.export.export(model.eval(), (x,)).graph)


class WithPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = two_layers()

    def forward(self, x):
        with collect_penalties(self.model) as penalties:
            output = self.model(x)
        return output.square().mean() + penalties.total()


@pytest.mark.parametrize(
    "record", [exported, lambda model, x: exported(model, x, strict=True), traced]
)
def test_a_graph_that_returns_the_penalty_trains_with_it(record):
    model, x = WithPenalty(), example()
    found = [
        (loss := each(x), torch.autograd.grad(loss, list(each.parameters())))
        for each in (model, record(model, x))
    ]
    assert_close(*found)
