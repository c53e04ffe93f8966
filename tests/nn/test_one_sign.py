"""Training says when a layer's binary input has one sign throughout."""

import copy
import warnings
from collections import OrderedDict

import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.helpers import QUIET
from torchnerv import fuse, fusion_report, scan
from torchnerv.nn import Conv1d, Conv2d, Linear
from torchnerv.nn.one_sign import BATCHES
from torchnerv.tasks import Task


def after(activation):
    head = nn.Sequential(activation, Linear(4, 2, binary=True, binary_input=True))
    return nn.Sequential(OrderedDict(stem=nn.Linear(3, 4), head=head))


def said(run, batches):
    """Train on each batch, and return what was said of signs."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        for x in batches:
            run(x).sum().backward()
    return [str(each.message) for each in caught if "binary_input" in str(each.message)]


def test_a_plain_loop_is_told_once_and_the_layer_is_named():
    model, batches = after(nn.Sigmoid()), torch.randn(3 * BATCHES, 8, 3)
    (message,) = said(model, batches)
    assert message.startswith("the Linear 'head.1' has binary_input")
    assert "above 0, as after a sigmoid" in message
    again = copy.deepcopy(model)
    assert said(lambda x: checkpoint(again, x, use_reentrant=False), batches) == [message]


@pytest.mark.parametrize("value", [0, -1, torch.nan])
@pytest.mark.parametrize("kind", [Conv1d, Conv2d])
def test_an_input_that_is_never_above_zero(kind, value):
    layer = kind(1, 2, 1, binary_input=True, activation=nn.ReLU(inplace=True))
    (message,) = said(layer, torch.full((BATCHES + 1, 1, 1, 3), float(value)))
    assert message.startswith(f"{kind.__name__}(1, 2, ")
    assert "0 or below, or NaN" in message


def test_a_task_is_told():
    batches = [{"inputs": torch.randn(8, 3), "targets": torch.randint(2, [8])}] * (BATCHES + 1)
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    with pytest.warns(UserWarning, match=r"the Linear 'model\.head\.1' has binary_input"):
        Trainer(max_epochs=1, **QUIET).fit(Task(after(nn.Sigmoid())), loader)


def test_no_false_alarms():
    count = 3 * BATCHES
    assert not said(after(nn.ReLU()), torch.randn(count, 8, 3))
    assert not said(after(nn.Sigmoid()).eval(), torch.randn(count, 8, 3))
    silence, sound = torch.zeros(count, 2, 4), torch.randn(1, 2, 4)
    for batches in (
        [*silence[: BATCHES - 1], *sound, *silence],
        [*sound, *silence],
        [silence[0] + 1, *silence],
    ):
        assert not said(Linear(4, 2, binary_input=True), batches)
    layer, sequence = Linear(4, 2, binary_input=True), torch.cat([silence, sound])
    assert not said(lambda steps: sum(map(layer, steps)), [sequence] * count)


def test_a_healthy_layer_is_looked_at_once(monkeypatch):
    counted, count = [], torch.Tensor.count_nonzero
    monkeypatch.setattr(torch.Tensor, "count_nonzero", lambda x: counted.append(x) or count(x))
    said(after(nn.Tanh()), torch.randn(3 * BATCHES, 8, 3))
    assert len(counted) == 1


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Linear(8, 8, binary=True, binary_input=True)

    def forward(self, steps):
        total = torch.zeros(steps.shape[1:])
        for x in steps:
            total = 0.5 * total + self.layer(x)
        return total


def test_a_fused_loop_is_not_judged_by_silence_at_its_ends():
    batches = torch.randn(2 * BATCHES, 60, 4, 8)
    batches[:, :10] = batches[:, -10:] = 0
    assert not said(model := fuse(Leaky()), batches)
    assert fusion_report(model).startswith("fused")


def said_by_a_task(model, shape):
    batch = {"inputs": torch.randn(shape), "targets": torch.randint(2, shape[:1])}
    loader = torch.utils.data.DataLoader([batch] * 3 * BATCHES, batch_size=None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        Trainer(max_epochs=1, **QUIET).fit(Task(model), loader)
    return [str(each.message) for each in caught if "binary_input" in str(each.message)]


class Scanned(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.head = nn.Sequential(activation, Linear(4, 4, binary=True, binary_input=True))

    def forward(self, x):
        def step(h, frame):
            return (h := self.head(h + frame)), h

        return scan(step, torch.zeros(len(x), 4), x.transpose(0, 1), backend="fused")[0]


@pytest.mark.parametrize(("activation", "count"), [(nn.Sigmoid(), 1), (nn.Tanh(), 0)])
def test_a_task_is_told_once_however_the_layer_runs(activation, count):
    compiled = after(activation)
    compiled.compile(backend="aot_eager")
    for model, shape in (
        (after(activation), (8, 3)),
        (compiled, (8, 3)),
        (Scanned(activation), (8, 5, 4)),
    ):
        messages = said_by_a_task(model, shape)
        assert len(messages) == count
        assert all(text.startswith("the Linear 'model.head.1' has") for text in messages)


def test_a_gradient_of_zeros_is_no_sign_of_one_sign():
    model = after(nn.Tanh()).append(nn.Dropout(1.0))
    model.compile(backend="eager")
    assert not said_by_a_task(model, (8, 3))
