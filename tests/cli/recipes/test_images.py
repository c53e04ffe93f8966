"""The image recipes and Go, from training to their use."""

import csv
import io
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open

import torchnerv
from tests.cli.tiny import TINY, TINY_GO, TINY_IMAGES, TINY_SPEECH, logged, metrics
from tests.go.records import write_games
from tests.images import write_classes
from tests.speech import write_recordings
from torchnerv.data import ImageDataModule
from torchnerv.errors import UserError
from torchnerv.nn import Conv2d, PackedConv2d
from torchnerv.nn.binary import stored_bytes


def convolutions(folder):
    return [m for m in torchnerv.load(folder).modules() if isinstance(m, Conv2d)]


def test_train_export_load_evaluate_and_predict(cli, refused):
    write_classes("images", 12)
    cli("train", *TINY_IMAGES, "trainer.max_epochs=6", "model.flip=true", "model.pad=1")
    assert metrics("run")["val/accuracy"] == 1
    assert Path("run/correlation.png").read_bytes().startswith(b"\x89PNG")
    model, images = torchnerv.load("run"), torch.tensor(ImageDataModule("images").val[0]["inputs"])
    assert model.input.normalize.mean.tolist() == pytest.approx(model.facts.mean)
    units = F.normalize(model.layers[:6](model.input(images)).transpose(0, 1).flatten(1))
    cosine = (units @ units.t()).fill_diagonal_(0).abs().sum().item() / (128 * 127)
    assert metrics("run")["val/cosine"] == pytest.approx(cosine, rel=1e-4)

    assert "2 layers packed" in cli("export", "checkpoint=run", "output=m.safetensors").err
    packed = torchnerv.load("m.safetensors")
    kinds = [type(m) for m in packed.modules() if isinstance(m, Conv2d | PackedConv2d)]
    assert (kinds, packed.facts) == ([Conv2d, PackedConv2d, PackedConv2d], model.facts)
    torch.testing.assert_close(packed(images), model(images))
    assert Path("m.safetensors").stat().st_size < stored_bytes(packed) + 4096  # the header
    with safe_open("m.safetensors", "pt") as file:
        assert str(Path.cwd()) not in file.metadata()["torchnerv"]

    write_classes("new", 2, (14, 20), seed=1)
    scored = cli("evaluate", "checkpoint=m.safetensors", "data.path=new")
    assert (json.loads(scored.out)["val/accuracy"], "on 6 images" in scored.err) == (1, True)
    cli("predict", "checkpoint=m.safetensors", "data.path=new", "output=labels.csv")
    rows = list(csv.DictReader(Path("labels.csv").read_text("utf-8").splitlines()))
    assert [row["label"] for row in rows] == ["'=blue"] * 2 + ["grün"] * 2 + ["red"] * 2

    assert "exists" in refused(cli, "export", "checkpoint=run", "output=m.safetensors")
    assert "end in .safetensors" in refused(cli, "export", "checkpoint=run", "output=m.pt")
    assert "is an export" in refused(cli, "train", "checkpoint=m.safetensors")
    assert "data.path" in refused(cli, "evaluate", "checkpoint=m.safetensors")
    assert "no Go model" in refused(cli, "play", "checkpoint=run")
    Path("m.safetensors").write_bytes(Path("m.safetensors").read_bytes()[:-1])
    with pytest.raises(UserError, match="is cut off"):
        torchnerv.load("m.safetensors")


def test_one_override_adds_the_penalty(cli):
    write_classes("images")
    cli("train", *TINY_IMAGES, "trainer.max_steps=10", "model.binary=false", "model.dot=0.01")
    assert logged("run", "train/penalty")[9] > 0
    assert [(layer.binary, layer.dot) for layer in convolutions("run")] == [(False, 0.01)] * 3


def test_singas_cifar10_net(cli, refused):
    write_classes("images")
    common = (*TINY_IMAGES, "experiment=cifar10", "trainer.max_steps=1")
    assert "layer 4 (AvgPool2d) gets [32, 2, 2]" in refused(cli, "train", *common, "data.size=6")
    cli("train", *common, "model.binary=true")
    found = [(m.out_channels, m.kernel_size[0], m.binary) for m in convolutions("run")]
    assert found == [(32, 5, False), (32, 5, True), (64, 5, True)]
    assert torchnerv.load("run").input.normalize.std.tolist() == [1, 1, 1]


def test_text_and_speech_models_export_too(cli):
    write_recordings()
    cli("train", *TINY, "output_dir=text")
    cli("train", *TINY_SPEECH, "trainer.max_steps=2")
    for name in ("text", "run"):
        cli("export", f"checkpoint={name}", f"output={name}.safetensors")
    first, second = (
        cli("sample", f"checkpoint={c}", "seed=0").out for c in ("text", "text.safetensors")
    )
    assert first == second
    first, second = (torchnerv.load(name) for name in ("run", "run.safetensors"))
    torch.testing.assert_close(first.facts.log_priors, second.facts.log_priors)
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_go_from_records_to_an_engine(cli, monkeypatch):
    write_games(count=3, moves=4)
    cli("train", *TINY_GO, "trainer.max_steps=3", "model.binary=true", "trainer.precision=64")
    assert [layer.binary for layer in convolutions("run")] == [False, True, True, True, True, False]
    cli("export", "checkpoint=run", "output=go.safetensors")
    assert (
        "12 moves of 3 games" in cli("evaluate", "checkpoint=go.safetensors", "data.path=games").err
    )
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"1 name #\xff\ngenmove b\n")))
    name, move, rest = cli("play", "checkpoint=go.safetensors", "gtp=true").out.split("\n\n")
    assert (name, rest) == ("=1 torchnerv", "")
    monkeypatch.setattr("sys.stdin", io.StringIO("quit\n"))
    assert f" {move.removeprefix('= ')} " in cli("play", "checkpoint=run").out
