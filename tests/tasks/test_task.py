import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning import Callback, Trainer
from torch import nn

from tests.helpers import QUIET
from torchnerv.data import TextDataModule
from torchnerv.models import CharRNN
from torchnerv.models.sampling import sample
from torchnerv.nn import Conv2d, collect_penalties
from torchnerv.tasks import Checkpoints, LanguageModel, Task, WarmupCosine

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:.*many workers")


class Losses(Callback):
    def __init__(self):
        self.train, self.val = [], []

    def on_train_batch_end(self, trainer, *_):
        self.train.append(float(trainer.callback_metrics["train/loss"]))

    def on_validation_end(self, trainer, _):
        self.val.append(float(trainer.callback_metrics["val/loss"]))


def test_gives_the_losses_of_a_hand_written_loop(tmp_path):
    # 4 lanes of 60 targets for training, so that the run crosses into a second epoch.
    (tmp_path / "text").write_text("".join("abcde"[i] for i in torch.randint(5, [482])))
    data = TextDataModule(tmp_path / "text", batch_size=4, chunk_size=10, val_fraction=0.5)
    model = CharRNN(5, 8, num_layers=2, dropout=0.2)
    optimizer = partial(torch.optim.RMSprop, lr=0.01)
    scheduler = partial(torch.optim.lr_scheduler.StepLR, step_size=2, gamma=0.5)
    task = LanguageModel(
        copy.deepcopy(model), data.vocabulary, optimizer=optimizer, scheduler=scheduler
    )
    torch.manual_seed(1)
    Trainer(
        **QUIET,
        max_steps=6,
        accumulate_grad_batches=2,
        val_check_interval=3,
        num_sanity_val_steps=0,
        gradient_clip_val=0.01,
        gradient_clip_algorithm="value",
        callbacks=[logged := Losses()],
    ).fit(task, data)

    def lanes(ids):
        return ids[:-1].long().view(4, 60).t(), ids[1:].long().view(4, 60).t()

    (x, y), (val_x, val_y) = lanes(data.ids[:241]), lanes(data.ids[241:])
    updates = optimizer(model.parameters())
    rates, train, val = scheduler(updates), [], []
    torch.manual_seed(1)
    for i in range(12):
        if (first := i % 6 * 10) == 0:
            state = None
        logits, state = model.train()(x[first : first + 10], state)
        state = state.detach()
        loss = F.cross_entropy(logits.flatten(0, 1), y[first : first + 10].flatten())
        (loss / 2).backward()
        train.append(loss.item())
        if i % 2 == 1:
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
            updates.step()
            updates.zero_grad()
            rates.step()
        if i % 3 == 2:
            val.append(
                F.cross_entropy(model.eval()(val_x)[0].flatten(0, 1), val_y.flatten()).item()
            )
    assert logged.train == pytest.approx(train, abs=1e-6)
    assert logged.val == pytest.approx(val, abs=1e-6)
    torch.testing.assert_close(task.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_learns_resumes_and_samples(tmp_path, accelerator, precision):
    (tmp_path / "text").write_text("abcabbc" * 300)

    def fit(steps, checkpoint=None):
        torch.manual_seed(0)
        data, model = TextDataModule(tmp_path / "text", 4, 10), CharRNN(3, 16, dropout=0.1)
        task = LanguageModel(model, data.vocabulary, optimizer=partial(torch.optim.Adam, lr=0.05))
        options = {"accelerator": accelerator, "precision": precision, "enable_checkpointing": True}
        saving = Checkpoints(tmp_path / str(steps))
        trainer = Trainer(**QUIET | options, devices=1, max_steps=steps, callbacks=[saving])
        trainer.fit(task, data, ckpt_path=checkpoint, weights_only=True)
        return task

    unbroken = fit(60)
    fit(25)
    resumed = fit(60, tmp_path / "25" / "last.ckpt")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())
    model = resumed.model.to(accelerator).eval()
    assert "".join(sample(model, resumed.vocabulary, "abcabbcabc", 11, 0)) == "abbcabcabbc"


def test_a_second_fit_starts_afresh(tmp_path):
    (tmp_path / "text").write_text("abcabbc" * 100)
    first, other = (TextDataModule(tmp_path / "text", size, 10) for size in (4, 3))
    task = Task(CharRNN(3, 8), partial(torch.optim.SGD, lr=0))
    logged = Losses()
    for data in (first, other, first):
        Trainer(**QUIET, max_steps=3, callbacks=[logged]).fit(task, data)
    assert logged.train[:3] == logged.train[6:]


def test_validation_weighs_every_counted_target_alike():
    model, x, y = nn.Linear(3, 4), torch.randn(5, 2, 3), torch.randint(4, (5, 2))
    mask = torch.tensor([[1, 0], [1, 1], [0, 1], [1, 1], [1, 1]])
    batches = [
        {"inputs": x, "targets": y, "mask": mask, "lengths": torch.tensor([5, 2])},
        {"inputs": x, "targets": y, "lengths": torch.tensor([0, 0])},
        {"inputs": x[:1], "targets": y[:1]},
        {"inputs": x[:1], "targets": torch.full_like(y[:1], -100)},
    ]
    times, rows = [0, 1, 3, 4, 1, 0, 0], [0, 0, 0, 0, 1, 0, 1]
    logits, targets = model(x[times, rows]), y[times, rows]
    (metrics,) = Trainer(**QUIET).validate(Task(model), iter(batches), verbose=False)
    assert metrics == pytest.approx(
        {
            "val/loss": F.cross_entropy(logits, targets).item(),
            "val/accuracy": (logits.argmax(-1) == targets).float().mean().item(),
        }
    )


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_no_counted_target_is_a_zero_loss_that_reaches_every_parameter():
    task, ids = Task(CharRNN(3, 4, embedding_size=2)), torch.zeros(5, 2, dtype=torch.int64)
    loss = task.training_step({"inputs": ids, "targets": ids, "lengths": torch.tensor([0, 0])}, 0)
    loss.backward()
    assert loss == 0
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in task.parameters())


def test_regression_needs_only_another_loss():
    x = torch.randn(64, 3)
    batches = [{"inputs": x, "targets": x @ torch.tensor([[1.0], [-2.0], [0.5]])}]
    task = Task(nn.Linear(3, 1), partial(torch.optim.SGD, lr=0.3), loss=nn.MSELoss())
    Trainer(**QUIET, max_steps=40, limit_val_batches=0).fit(task, iter(batches * 40))
    torch.testing.assert_close(task.model.weight[0], torch.tensor([1.0, -2.0, 0.5]))


def test_warmup_cosine():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=2)
    schedule, rates = WarmupCosine(optimizer, total_steps=6, warmup=0.34), []
    for _ in range(7):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([1, 2, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5, 0])


def test_the_dot_penalty_is_trained_on():
    model = nn.Sequential(Conv2d(2, 3, 2, dot=0.5), nn.Flatten())
    batch = {"inputs": torch.randn(5, 2, 2, 2), "targets": torch.arange(5) % 3}
    with collect_penalties(model) as penalties:
        loss = F.cross_entropy(model(batch["inputs"]), batch["targets"])
    expected = model[0].weight - torch.autograd.grad(loss + penalties.total(), model[0].weight)[0]
    trainer = Trainer(max_steps=1, limit_val_batches=0, **QUIET)
    trainer.fit(Task(model, partial(torch.optim.SGD, lr=1)), iter([batch]))
    torch.testing.assert_close(model[0].weight, expected)
    logged = {"train/loss": loss, "train/penalty": penalties.total()}
    torch.testing.assert_close(dict(trainer.callback_metrics), logged)
