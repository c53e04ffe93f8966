"""Which learning rate a task trains at, after a finder and from a checkpoint."""

from functools import partial

import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch import nn

from tests.tasks.test_lightning import own, trainer
from torchnerv.errors import UserError
from torchnerv.tasks import Task

pytestmark = pytest.mark.filterwarnings("ignore")
SGD = partial(torch.optim.SGD, lr=1e-3)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rates(task, **options):
    (fitting := trainer(max_steps=2)).fit(task, own()[1], **options)
    return [group["lr"] for group in fitting.optimizers[0].param_groups]


def find(task, **options):
    found = Tuner(trainer(max_steps=1)).lr_find(task, datamodule=own()[1], **options)
    return found.suggestion()


class Keeps(Task):
    def __init__(self, name, value):
        super().__init__(nn.Linear(3, 3), SGD)
        setattr(self, name, value)


@pytest.mark.parametrize("value", [0.5, nn.Parameter(torch.ones(())), "cosine"], ids=type)
def test_a_subclasss_own_lr_is_not_the_optimizers(value):
    assert rates(task := Keeps("lr", value)) == [1e-3]
    assert task.lr is value


@pytest.mark.parametrize("name", ["lr", "learning_rate"])
def test_it_counts_once_the_finder_has_set_it(name):
    found = find(task := Keeps(name, 0.5), update_attr=False)
    assert rates(task) == [1e-3]
    setattr(task, name, found / 2)
    assert rates(task) == [found / 2]
    assert [find(task)] == rates(task)


@pytest.mark.parametrize("name", ["lr", "learning_rate"])
def test_a_rate_set_by_hand_counts(name):
    setattr(task := Task(nn.Linear(3, 3), SGD), name, 0.5)
    assert rates(task) == [0.5]


def test_parameter_groups_keep_their_proportions():
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))

    def optimizer(_):
        pairs = zip(model, [0.0, 0.001, 0.01], strict=True)
        return torch.optim.SGD([{"params": layer.parameters(), "lr": lr} for layer, lr in pairs])

    found = find(task := Task(model, optimizer))
    assert rates(task) == pytest.approx([0, found / 10, found], rel=1e-12, abs=0)


def saved(optimizer=SGD):
    found = find(task := Task(nn.Linear(3, 3), optimizer))
    (fitting := trainer(max_steps=1)).fit(task, own()[1])
    fitting.save_checkpoint("found.ckpt")
    return found


def test_a_stored_rate_goes_with_the_stored_optimizer():
    found, load = saved(), partial(Task.load_from_checkpoint, "found.ckpt")
    assert rates(load()) == [found]
    assert rates(load(optimizer=partial(SGD, lr=0.25))) == [0.25]
    assert rates(load(lr=0.125)) == rates(load(optimizer=SGD, lr=0.125)) == [0.125]
    saved(lambda parameters: SGD(parameters))
    with pytest.raises(UserError, match="pass optimizer="):
        rates(load())


def test_a_trainer_takes_a_stored_rate_only_to_resume():
    found, task = saved(), Task(nn.Linear(3, 3), SGD)
    trainer().validate(task, own()[1], ckpt_path="found.ckpt", verbose=False)
    assert rates(task) == [1e-3]
    assert rates(task, ckpt_path="found.ckpt") == [task.lr] == [found]
