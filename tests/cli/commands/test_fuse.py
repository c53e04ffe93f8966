"""`fuse=true`, from training to export."""

import json

import pytest
import torch

import torchnerv
from tests.cli import own
from tests.cli.tiny import TRUSTED, metrics
from torchnerv.cli.runs import fusing


@pytest.fixture
def fused(monkeypatch):
    """What the commands have fused."""
    seen = []
    monkeypatch.setattr(fusing, "fuse", lambda module: seen.append(torchnerv.fuse(module)))
    return seen


def has_fused_a_loop(module):
    return torchnerv.fusion_report(module).startswith(f"fused  {own.__file__}")


def test_a_fused_run(cli, fit, predict, fused):
    fit("Looped", "rows", "output_dir=plain", load=False, targets="classes")
    assert fused == []
    model = fit("Looped", "rows", "fuse=true", targets="classes")
    plain = torchnerv.load("plain", trust_checkpoint=True)
    assert type(model) is own.Looped
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)

    scored = json.loads(cli("evaluate", *TRUSTED).out)
    assert scored == pytest.approx(metrics("run"))
    torch.testing.assert_close(predict("out.npy"), model(own.X))
    assert [*map(has_fused_a_loop, fused)] == [True] * 3
    assert json.loads(cli("evaluate", *TRUSTED, "fuse=false").out) == pytest.approx(scored)
    cli("export", *TRUSTED, "output=model.safetensors")

    further = "train", "--config-dir", "mine", "experiment=e", *TRUSTED, "output_dir=run"
    said = cli(*further, "trainer.max_steps=4").err
    assert said.count(f"fused  {own.__file__}") == 1
    assert "fused  " not in cli(*further, "trainer.max_steps=5", "fuse=false").err
    assert len(fused) == 4


def test_where_it_does_not_apply(train, refused, tmp_path):
    assert "a model with code of your own" in refused(train, "fuse=true")
    assert "fuse must be true or false, got 'auto'" in refused(train, "fuse=auto")
    assert not (tmp_path / "run" / "config.yaml").exists()
