"""`FrameClassifier` on real targets that are far from 0 and 1."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer
from torch import nn

from tests.speech import utterances
from torchnerv.data import SpeechDataModule
from torchnerv.errors import UserError
from torchnerv.models import SpeechDNN
from torchnerv.nn import Denormalize, Normalize
from torchnerv.serialization.onnx import export_onnx
from torchnerv.tasks import FrameClassifier

FEATURES = utterances()[0]
INPUTS = torch.tensor(np.concatenate([*FEATURES.values()]))[:, None]
MEAN, STD = np.array([100_000, -0.002], "f"), np.array([5000, 0.0001], "f")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data_of(mean=MEAN, std=STD):
    np.savez("x.npz", **FEATURES)
    np.savez("y.npz", **{key: (x[:, :2] - 11) * std + mean for key, x in FEATURES.items()})
    return SpeechDataModule("x.npz", "y.npz", "x.npz", context=0, batch_size=100, seed=0)


def fitted(model, data, loss=F.mse_loss, steps=6, facts=None, **options):
    optimizer = partial(torch.optim.SGD, lr=0.1)
    task = FrameClassifier(model, facts or data.facts, loss=loss, optimizer=optimizer)
    trainer = Trainer(max_steps=steps, accelerator="cpu", barebones=True, limit_val_batches=0)
    trainer.fit(task, data, **options)
    return trainer


def dnn():
    torch.manual_seed(0)
    return SpeechDNN(4, 2, frames=1, hidden_sizes=[8])


class Own(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.normalize, self.linear, self.last = Normalize(4), nn.Linear(4, 2), last

    def forward(self, x):
        return self.last(self.linear(self.normalize(x[:, 0])))


@pytest.mark.parametrize("loss", [nn.MSELoss(), F.l1_loss])
@pytest.mark.parametrize("kind", ["dnn", "sequential", "own"])
def test_the_units_of_each_column_do_not_change_what_is_learnt(kind, loss):
    others = {
        "sequential": nn.Sequential(Normalize(4), nn.Flatten(), nn.Linear(4, 2)),
        "own": Own(Denormalize(2)),
    }
    plain = copy.deepcopy(model := others.get(kind, dnn()))
    fitted(model, data_of(), loss)
    fitted(plain, data_of(0, 1), loss)
    found = (model(INPUTS).detach().numpy() - MEAN) / STD
    np.testing.assert_allclose(found, plain(INPUTS).detach(), atol=1e-3)


@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.HuberLoss(), nn.SmoothL1Loss(beta=50)])
def test_it_learns_and_is_rebuilt_from_its_checkpoint(loss):
    fitted(model := dnn(), data_of(), loss, steps=90).save_checkpoint("a.ckpt")
    errors = (model(INPUTS).detach().numpy() - MEAN) / STD - (INPUTS[:, 0, :2].numpy() - 11)
    assert (abs(errors).mean(0) < 0.3).all()  # the deviation is 1.4
    for given in ({}, {"model": dnn()}):
        loaded = FrameClassifier.load_from_checkpoint("a.ckpt", **given)
        assert torch.equal(loaded(INPUTS), model(INPUTS))


def test_an_onnx_export_gives_the_units():
    runtime = pytest.importorskip("onnxruntime")
    fitted(model := dnn(), data_of())
    export_onnx(model.eval(), (INPUTS,), "m.onnx")
    session = runtime.InferenceSession("m.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: INPUTS.numpy()})
    np.testing.assert_allclose(found.mean(0), MEAN, rtol=0.05)


def test_a_model_that_cannot_reach_the_targets_is_refused():
    with pytest.raises(UserError, match=r"end the model with torchnerv\.nn\.Denormalize\(2\)"):
        fitted(Own(nn.Identity()), data_of())
    fitted(Own(lambda x: x + torch.tensor(MEAN)), data_of(std=1))


def test_a_checkpoint_without_the_targets_statistics_goes_on_as_it_was():
    data = data_of(3, 2)
    bare = replace(data.facts, target_mean=None, target_std=None)
    fitted(dnn(), data, steps=3, facts=bare).save_checkpoint("a.ckpt")
    stored = torch.load("a.ckpt")
    del stored["torchnerv"]["speech"]["target_mean"], stored["torchnerv"]["speech"]["target_std"]
    torch.save(stored, "a.ckpt")
    fitted(expected := dnn(), data_of(3, 2), facts=bare)
    fitted(model := dnn(), data_of(3, 2), ckpt_path="a.ckpt")
    torch.testing.assert_close(model(INPUTS), expected(INPUTS))
    loaded = FrameClassifier.load_from_checkpoint("a.ckpt", loss=F.mse_loss)
    assert torch.equal(loaded.model.output.weight, stored["state_dict"]["model.output.weight"])
