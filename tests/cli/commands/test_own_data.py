"""Every row of the user's own data, once and in its place."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from tests.cli.own import X
from tests.cli.own_tasks import Seen
from tests.cli.runs.test_faults import fault
from tests.cli.tiny import TINY_IMAGES, TINY_SPEECH, TRUSTED, metrics
from tests.images import write_classes
from tests.speech import write_recordings
from torchnerv.cli.runs.stored import new_data
from torchnerv.cli.runs.stored.loader_order import in_order
from torchnerv.errors import UserError

DATA, MSE = "tests.cli.own_tasks", "torch.nn.MSELoss"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _files(_in_a_folder_with_text):
    np.save("old.npy", X)
    np.save("new.npy", 2 * X)


def test_a_long_sequence_is_not_cut(fit, predict):
    model = fit("Recurrent", f"{DATA}.one_sequence", loss=MSE)
    torch.testing.assert_close(predict("a.npy"), model(X)[0])


@pytest.mark.parametrize("most_rows", [2, 100])
def test_a_file_that_is_divided_is_refused(fit, predict, refused, monkeypatch, most_rows):
    monkeypatch.setattr(new_data, "_MOST_ROWS", most_rows)
    model = fit("Linear", f"{DATA}.divided", loss=MSE, path="old.npy")
    for keys in (["path=new.npy"], ["path=old.npy"], ["path=new.npy", "test=true"]):
        said = refused(predict, "a.npy", *(f"++data.{key}" for key in keys))
        assert f"every row of data.{keys[0]}, which it reads for training and validation" in said
    assert not Path("a.npy").exists()
    part = predict("a.npy", "data.path=new.npy", "split=val")
    torch.testing.assert_close(part, model(2 * X[-5:]))
    whole = predict("a.npy", "+data.val_path=new.npy", "+data.test=true")
    torch.testing.assert_close(whole, model(2 * X))


def test_a_predict_dataloader_has_every_row_unless_it_is_another_split(fit, predict, refused, cli):
    model = fit("Linear", f"{DATA}.Divided", loss=MSE, path="old.npy")
    assert json.loads(cli("evaluate", *TRUSTED).out) == pytest.approx(metrics("run"))
    unreadable = "+data.no_such_option=1"  # of the training loader, which may have any of the rows
    assert "every row" in refused(predict, "a.npy", "data.path=new.npy", unreadable)
    Path("old.npy").unlink()
    whole = predict("a.npy", "data.path=new.npy", "+data.predict=all")
    torch.testing.assert_close(whole, model(2 * X))
    assert "every row" in refused(predict, "a.npy", "data.path=new.npy", "+data.predict=val")


class Drawn:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(torch.randperm(20)[: self.rows])


def test_samplers_are_put_in_order():
    rows = torch.arange(20)
    for options in [
        {"sampler": Drawn(20), "batch_size": 3, "drop_last": True},
        {"sampler": DistributedSampler(rows, 1, 0), "batch_size": 3},
        {"batch_sampler": [[*range(1, 20, 2)], [*range(0, 20, 2)]]},
        {"batch_sampler": BatchSampler(RandomSampler(rows), 3, drop_last=True)},
        {"sampler": BatchSampler(RandomSampler(rows), 3, drop_last=True), "batch_size": None},
    ]:
        assert torch.equal(torch.cat([*in_order(DataLoader(rows, **options))]), rows)
    torch.manual_seed(0)
    with pytest.raises(UserError, match="Drawn draws other rows each time"):
        in_order(DataLoader(rows, sampler=Drawn(10)))


@pytest.mark.parametrize(("shuffle", "batch"), [(False, 3), (True, 3), (True, 13)])
def test_a_plain_loader_resumes_within_an_epoch(fit, monkeypatch, shuffle, batch):
    def train(*keys):
        keys = (*keys, f"+callbacks.seen._target_={DATA}.Seen", "trainer.max_steps=20")
        fit(
            "Linear",
            f"{DATA}.Divided",
            *keys,
            loss=MSE,
            load=False,
            path="old.npy",
            shuffle=shuffle,
        )

    monkeypatch.setattr(Seen, "rows", [], raising=False)
    train("output_dir=unbroken")
    unbroken, Seen.rows = Seen.rows, []
    with pytest.raises(SystemExit, match="143"):
        train(*fault("SIGTERM", batch))
    train()
    end = 40 * (batch // 10 + 1)
    assert Seen.rows[:end] == unbroken[:end]
    assert sorted(Seen.rows) == sorted(unbroken)


def test_a_validation_share_that_has_moved_is_refused(cli, refused):
    lines = [f"{line.rpartition(',')[0]}\n" for line in write_recordings().read_text().splitlines()]
    Path("manifest.csv").write_text("".join(lines))
    write_classes("images", 8)
    cli("train", *TINY_SPEECH, "trainer.max_steps=1", "output_dir=speech", "data.val_fraction=0.5")
    cli("train", *TINY_IMAGES, "trainer.max_steps=1")
    for file in list(Path("images").glob("*/*")):
        file.rename(file.with_stem(f"renamed {file.stem}"))
    Path("manifest.csv").write_text("".join([lines[0], *lines[2::2]]))
    for run in ("speech", "run"):
        assert "data that was trained on" in refused(cli, "evaluate", f"checkpoint={run}")
