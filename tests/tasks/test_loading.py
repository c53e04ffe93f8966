"""A loaded task has the arguments that it was trained with, or says which it lacks."""

import copy
import inspect
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import LambdaLR, StepLR

from tests.tasks.test_lightning import trainer
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.tasks import Task

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
BATCH = {"inputs": X, "targets": X.argmax(1)}
LINEAR = {"_target_": "torch.nn.Linear", "in_features": 3, "out_features": 3}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fitted(task, batch=BATCH):
    (fitting := trainer(max_steps=2)).fit(task, iter([batch] * 2))
    return fitting


def reloaded(task, batch=BATCH, without=(), **given):
    """`without` names the entries that an earlier format lacks."""
    fitted(task, batch).save_checkpoint("task.ckpt")
    if without:
        contents = torch.load("task.ckpt")
        for name in without:
            del contents["torchnerv"][name]
        torch.save(contents, "task.ckpt")
    return type(task).load_from_checkpoint("task.ckpt", weights_only=True, **given)


def assert_train_alike(task, loaded, batch=BATCH):
    for each in (task, loaded):
        fitted(each, batch)
    torch.testing.assert_close(loaded.state_dict(), task.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (F.mse_loss, X),
        (partial(F.huber_loss, delta=np.float32(0.1)), X),
        (partial(F.cross_entropy, weight=torch.tensor([1.0, 2, 9])), X.argmax(1)),
    ],
)
def test_torchs_functions_come_back(loss, targets):
    task, batch = Task(nn.Linear(3, 3), SGD, loss=loss), BATCH | {"targets": targets}
    loaded = reloaded(task, batch)
    assert isinstance(loss, partial) or loaded.loss is loss
    assert_train_alike(task, loaded, batch)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, outputs, targets):
        return F.cross_entropy(self.scale * outputs, targets)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("loss", lambda x, y: F.cross_entropy(2 * x, y)),
        ("loss", Scaled()),
        ("optimizer", lambda parameters: SGD(parameters, 0.5)),
        ("scheduler", partial(LambdaLR, lr_lambda=lambda step: 9)),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_when_it_is_needed(name, part):
    loaded = reloaded(task := Task(nn.Linear(3, 3), **{name: part}))
    torch.testing.assert_close(trainer().predict(loaded, iter([BATCH])), [task(X)])
    if name != "loss":
        assert trainer().validate(loaded, iter([BATCH]), verbose=False)
    with pytest.raises(UserError, match=f"pass {name}="):
        fitted(loaded)
    given = {name: copy.deepcopy(part)}
    assert_train_alike(task, Task.load_from_checkpoint("task.ckpt", **given))


def test_a_checkpoint_without_parts_opens_and_asks_for_them():
    task = Task(nn.Linear(3, 3), config={"model": LINEAR})
    loaded = reloaded(task, without=["parts", "arguments"])
    assert torch.equal(loaded(X), task(X))
    with pytest.raises(UserError, match="pass loss="):
        trainer().validate(loaded, iter([BATCH]))


@pytest.mark.parametrize(
    "config",
    [
        {"model": "linear", "loss": "smooth", "optimizer": {"lr": 0.5}, "scheduler": None},
        {
            "model": {"_target_": "torch.nn.Identity"},
            "loss": {"_target_": "torch.nn.CrossEntropyLoss"},
            "optimizer": {"_target_": "torch.optim.SGD", "_partial_": True, "lr": 0.1},
        },
    ],
    ids=["notes", "outdated"],
)
def test_a_config_does_not_override_the_parts_that_trained(config):
    parts = {"optimizer": partial(SGD, lr=0.5), "scheduler": partial(StepLR, step_size=1)}
    loss = nn.CrossEntropyLoss(label_smoothing=0.5)
    task = Task(nn.Linear(3, 3), loss=loss, config=config, **parts)
    assert_train_alike(task, reloaded(task))
    assert Checkpoint.read("task.ckpt").section("loss", False)["label_smoothing"] == 0.5


def test_a_configs_loss_is_not_taken_for_another():
    config = {"model": LINEAR, "loss": {"_target_": f"{__name__}.Scaled"}}
    task = Task(nn.Linear(3, 3), loss=Scaled(), config=config)
    with pytest.raises(UserError, match="trust_checkpoint"):
        fitted(reloaded(task))
    assert_train_alike(task, Task.load_from_checkpoint("task.ckpt", trust_checkpoint=True))
    task = Task(nn.Linear(3, 3), loss=lambda x, y: x.sum(), config=config)
    with pytest.raises(UserError, match="pass loss="):
        fitted(reloaded(task, trust_checkpoint=True))
    with pytest.raises(UserError, match="does not describe its loss"):
        Checkpoint.read("task.ckpt").section("loss", True)


def test_the_models_dtype_comes_back():
    task, batch = Task(nn.Linear(3, 3).double()), BATCH | {"inputs": X.double()}
    assert_train_alike(task, reloaded(task, batch), batch)


class WithOptions(Task):
    def __init__(self, model, **options):
        super().__init__(model, **options)


class WithDefaults(Task):
    def __init__(self, model, loss=None, optimizer=AdamW):
        super().__init__(model, optimizer, loss=loss)


@pytest.mark.parametrize("kind", [WithOptions, WithDefaults])
@pytest.mark.parametrize("without", [[], ["arguments"]], ids=["current", "older"])
def test_a_subclass_gets_its_parts_back(kind, without):
    for loss in (nn.CrossEntropyLoss(label_smoothing=0.5), F.nll_loss):
        task = kind(nn.Linear(3, 3), loss=loss, optimizer=partial(SGD, lr=0.5))
        assert_train_alike(task, reloaded(task, without=without))
    with pytest.raises(UserError, match="pass loss="):
        fitted(reloaded(kind(nn.Linear(3, 3), loss=lambda x, y: x.sum()), without=without))


class Tuned(Task):
    def __init__(self, model, gain=1.0, smoothing=0.0, shape=torch.tanh, extra=None):
        super().__init__(model, SGD, loss=nn.CrossEntropyLoss(label_smoothing=smoothing))
        self.gain, self.shape = gain, shape

    def training_step(self, batch, batch_idx):
        return self.gain * self.shape(super().training_step(batch, batch_idx))


def test_a_subclass_gets_its_own_arguments_back():
    task = Tuned(nn.Linear(3, 3), 5.0, smoothing=0.3, extra={"sizes": (1, 2)})
    assert_train_alike(task, reloaded(task))
    changed = Tuned.load_from_checkpoint("task.ckpt", smoothing=0.0)
    assert (changed.gain, changed.loss.label_smoothing) == (5, 0)
    assert Tuned.load_from_checkpoint("task.ckpt", loss=F.nll_loss).loss is F.nll_loss
    assert Task.load_from_checkpoint("task.ckpt").loss.label_smoothing == 0.3
    assert [*inspect.signature(Tuned).parameters][:2] == ["model", "gain"]
    assert next(iter(inspect.signature(Task).parameters)) == "model"


def test_a_subclasss_argument_that_cannot_be_stored_is_asked_for():
    with pytest.raises(UserError, match="pass shape="):
        fitted(reloaded(Tuned(nn.Linear(3, 3), shape=torch.sin)))
    for extra in (object(), nn.Linear(3, 3), LINEAR):
        with pytest.raises(UserError, match="pass extra="):
            reloaded(Tuned(nn.Linear(3, 3), extra=extra))
    with pytest.raises(UserError, match="has made another loss"):
        fitted(reloaded(Tuned(nn.Linear(3, 3), smoothing=0.3), without=["arguments"], gain=2))


def test_an_argument_left_out_of_the_hyperparameters_is_not_stored():
    class Private(Task):
        def __init__(self, width, token=None):
            super().__init__(nn.Linear(3, width))
            self.save_hyperparameters(ignore="token")

    assert reloaded(Private(4, token="private")).model.out_features == 4
    assert "private" not in str(Checkpoint.read("task.ckpt").contents)


def test_a_subclasss_own_config_comes_back_or_is_asked_for():
    class Configured(Task):
        def __init__(self, model, config=None):
            super().__init__(model)
            self.settings = config

    assert reloaded(Configured(nn.Linear(3, 3), {"gain": 2})).settings == {"gain": 2}
    with pytest.raises(UserError, match="pass config="):
        reloaded(Configured(nn.Linear(3, 3), {"gain": object()}))
