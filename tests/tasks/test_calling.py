"""What a task's model is called with."""

import pytest
import torch
from lightning import Trainer
from torch import nn

from tests.helpers import QUIET
from torchnerv.data import SequenceBuffer
from torchnerv.errors import UserError
from torchnerv.nn import GRU, Add, Network
from torchnerv.serialization.flat_model import FlatModel
from torchnerv.tasks import Task

pytestmark = pytest.mark.filterwarnings("ignore")


def predicted(model, batches):
    return Trainer(**QUIET).predict(Task(model), iter(batches))


class Gain(nn.Module):
    def forward(self, x, knobs=None, *, mask=None, **others):
        assert not others
        return x * knobs * mask


class Summing(nn.Module):
    def forward(self, x, knobs=1, state=None):
        sums = (x * knobs).cumsum(0) + (0 if state is None else state)
        return sums, sums[-1:]


def test_the_model_gets_the_fields_that_it_names():
    x, knobs = torch.randn(2, 4, 3)
    batch = {"inputs": x, "targets": 0 * x, "knobs": knobs, "mask": x > 0, "other": x}
    torch.testing.assert_close(predicted(Gain(), [batch]), [x * knobs * (x > 0)])
    loss = Task(Gain(), loss=nn.MSELoss()).training_step(batch, 0)
    torch.testing.assert_close(loss, (x * knobs)[x > 0].square().mean())


def test_the_state_goes_to_its_own_argument():
    x, knobs = torch.randn(2, 6, 2, 1)
    batches = [{"inputs": a, "knobs": b} for a, b in zip(x.chunk(2), knobs.chunk(2), strict=True)]
    torch.testing.assert_close(torch.cat(predicted(Summing(), batches)), (x * knobs).cumsum(0))
    flat = FlatModel(Summing(), (x,), recurrent=True)
    flat.first_state([x], {1: "batch"})
    torch.testing.assert_close(flat([x], [knobs[:1]])[0], x.cumsum(0) + knobs[:1])


def test_a_batch_may_bring_its_own_state():
    x, state = torch.randn(3, 2, 1), torch.randn(1, 2, 1)
    found = predicted(Summing(), [{"inputs": x, "state": state}] * 2)
    torch.testing.assert_close(found, [x.cumsum(0) + state] * 2)


def test_the_mask_of_targets_is_not_a_transformers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 1, 4), 1).eval()
    x = torch.randn(3, 3, 2)
    found = predicted(model, [{"inputs": x, "mask": torch.eye(3).bool()}])
    torch.testing.assert_close(found, [model(x)])


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, state=None, lengths=None, resets=None):
        outputs, state = self.inner(x, state, lengths=lengths, resets=resets)
        return outputs["y"] if isinstance(outputs, dict) else outputs, state


def ahead():
    return Network({"x": 1}, {"y": Add()}, {"y": ["x@-1", "x@+1"]}, "y", backend="stepped")


def both_ways():
    return GRU(1, 2, bidirectional=True, backend="reference")


@pytest.mark.parametrize(
    "make", [ahead, both_ways, lambda: Around(ahead()), lambda: Around(both_ways())]
)
def test_a_model_that_reads_later_steps_takes_only_whole_sequences(make):
    model, x = make(), torch.randn(4, 3, 1)
    blocks, whole = [{"inputs": x[:, lane]} for lane in range(3)], Around(model)(x)[0]

    def chunks(size):
        return SequenceBuffer(blocks, batch_size=2, chunk_size=size, shuffle=False)

    torch.testing.assert_close(torch.cat(predicted(model, chunks(4)), 1)[:, :3], whole)
    padded = [{"inputs": x, "lengths": torch.tensor([4] * 3)}] * 2
    torch.testing.assert_close(predicted(model, padded), [whole] * 2)
    for cut in (chunks(3), [{"inputs": part} for part in x.chunk(2)]):
        with pytest.raises(UserError, match="reads later steps"):
            predicted(model, cut)


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
def test_a_network_that_reads_later_steps_is_not_scored_in_chunks(stage):
    model = Network({"x": 1}, {"y": nn.Linear(1, 1)}, {"y": "x@+1"}, "y")
    chunks = [{"inputs": x, "targets": x} for x in torch.randn(2, 3, 2, 1)]
    with pytest.raises(UserError, match="reads later steps"):
        getattr(Trainer(**QUIET, max_epochs=1), stage)(Task(model, loss=nn.MSELoss()), iter(chunks))


def test_a_model_may_say_that_its_bidirectional_layer_is_not_along_time():
    model = Around(both_ways())
    model.looks_ahead = False
    assert len(predicted(model, [{"inputs": torch.randn(2, 3, 1)}] * 2)) == 2
