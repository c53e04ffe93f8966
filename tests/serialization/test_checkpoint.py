import os
from dataclasses import replace

import pytest
import torch

import torchnerv
import torchnerv.nn
from tests.helpers import ROOT
from torchnerv.errors import UserError
from torchnerv.serialization import specs
from torchnerv.serialization.checkpoint import KEY, Checkpoint, require_same_classes
from torchnerv.tasks import FrameClassifier, ImageClassifier


def write(path, model, weights=None, version=1):
    entry = {"format_version": version, "config": {"model": model}}
    state = {f"model.{name}": value for name, value in (weights or {}).items()}
    torch.save({"torchnerv": entry, "state_dict": state}, path)
    return path


def test_rebuilds_a_model_of_known_classes(tmp_path):
    original = torch.nn.Sequential(torchnerv.nn.OneHot(4), torch.nn.Linear(4, 2))
    layers = [
        {"_target_": "torchnerv.nn.OneHot", "vocab_size": 4},
        {"_target_": "torch.nn.Linear", "_args_": [4, 2]},
    ]
    spec = {"_target_": "torch.nn.Sequential", "_args_": layers}
    model = torchnerv.load(write(tmp_path / "a.ckpt", spec, original.state_dict()))
    assert not model.training
    torch.testing.assert_close(model(torch.arange(4)), original(torch.arange(4)))


@pytest.mark.parametrize("target", ["os.mkdir", "torch.nn.functional.torch.hub.os.mkdir"])
@pytest.mark.parametrize("nest", [lambda s: s, lambda s: [s], lambda s: {"a": {"b": [s]}}])
def test_any_other_target_needs_trust(tmp_path, target, nest):
    made = tmp_path / "made"
    inner = nest({"_target_": target, "_args_": [str(made)]})
    path = write(tmp_path / "a.ckpt", {"_target_": "torch.nn.Identity", "anything": inner})
    with pytest.raises(UserError, match="trust_checkpoint=true"):
        torchnerv.load(path)
    assert not made.exists()
    torchnerv.load(path, trust_checkpoint=True)
    assert made.exists()


def test_nothing_is_interpolated():
    assert specs.build({"_target_": "builtins.dict", "a": "${oc.env:HOME}"}) == {
        "a": "${oc.env:HOME}"
    }


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_code_never_runs(tmp_path):
    path = write(tmp_path / "a.ckpt", MakesAFolder(tmp_path / "made"))
    with pytest.raises(UserError, match="more than tensors and plain values"):
        torchnerv.load(path, trust_checkpoint=True)
    assert not (tmp_path / "made").exists()


def test_files_that_cannot_be_opened(tmp_path):
    path = tmp_path / "a.ckpt"
    with pytest.raises(UserError, match="there is no checkpoint"):
        torchnerv.load(path)
    with pytest.raises(UserError, match=r"format version 2.*upgrade"):
        torchnerv.load(write(path, None, version=2))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match="is cut off"):
        torchnerv.load(path)
    torch.save({"state_dict": {}}, path)
    with pytest.raises(UserError, match="not written by torchnerv"):
        torchnerv.load(path)


@pytest.mark.parametrize("kind", ["speech", "images"])
def test_a_run_goes_on_only_with_its_own_classes(kind):
    checkpoint = Checkpoint.read(ROOT / "tests" / "stored" / "version_1" / f"{kind}.ckpt")
    facts, model = getattr(checkpoint, kind), checkpoint.model(trust=False)
    task = {"speech": FrameClassifier, "images": ImageClassifier}[kind]
    task(model, facts).on_load_checkpoint(checkpoint.contents)
    task(model).on_load_checkpoint(checkpoint.contents)  # which knows of no classes
    swapped = replace(facts, classes=facts.classes[::-1])
    with pytest.raises(UserError, match=rf"other classes.*read\(path\).{kind}"):
        task(model, swapped).on_load_checkpoint(checkpoint.contents)
    require_same_classes({KEY: {kind: None}}, kind, swapped)  # nor does this checkpoint
