"""The recipes with binary weights and activations, from training to their packed files."""

import json

import pytest
import torch
import yaml

import torchnerv
from tests.cli.tiny import TINY_BINARY_SPEECH, TINY_IMAGES, metrics
from tests.images import write_classes
from tests.speech import write_recordings
from torchnerv.models import SpeechDNN
from torchnerv.nn import Conv2d, PackedLayer, pack_binary
from torchnerv.nn.binary import stored_bytes
from torchnerv.serialization.describe import describe
from torchnerv.serialization.specs import build


def exported(cli, x):
    """Return the run's export, having checked that it computes what the run's model does."""
    cli("export", "checkpoint=run", "output=m.safetensors")
    packed = torchnerv.load("m.safetensors")
    with torch.no_grad():
        torch.testing.assert_close(packed(x), torchnerv.load("run")(x))
    return packed


def signs_taken(model):
    return [layer.binary_input for layer in model.modules() if isinstance(layer, PackedLayer)]


def test_speech(cli):
    write_recordings()
    cli("train", *TINY_BINARY_SPEECH, "trainer.max_epochs=3", "optimizer.lr=0.02")
    assert metrics("run")["val/utterance_accuracy"] == 1
    assert signs_taken(exported(cli, torch.randn(5, 11, 8))) == [False, True]
    scored = cli("evaluate", "checkpoint=m.safetensors", "data.path=manifest.csv").out
    assert json.loads(scored) == pytest.approx(metrics("run"), abs=1e-4)


def test_the_speech_recipe_packs_to_under_32_kb_for_digits(cli):
    config = yaml.safe_load(cli("train", "experiment=speech_dnn_binary", "--cfg", "job").out)
    model = build(config["model"], input_size=40, output_size=10, frames=11)
    assert stored_bytes(pack_binary(model)) < 32_000
    assert repr(build(describe(model))) == repr(model)


def test_training_says_that_a_sigmoid_has_one_sign(cli):
    write_recordings()
    with pytest.warns(UserWarning, match=r"'model\.hidden\.1\.0' has binary_input.*sigmoid"):
        cli("train", *TINY_BINARY_SPEECH, "model.activation=sigmoid", "trainer.max_steps=6")


def test_binary_input_needs_a_second_hidden_layer():
    with pytest.raises(ValueError, match="needs two hidden layers or more"):
        SpeechDNN(4, 2, hidden_sizes=[8], binary_input=True)


def test_images(cli):
    write_classes("images", 12)
    cli("train", *TINY_IMAGES, "experiment=binary_net", "trainer.max_epochs=6")
    assert metrics("run")["val/accuracy"] == 1
    shape = torchnerv.load("run").facts.shape
    packed = exported(cli, torch.randint(256, (3, *shape), dtype=torch.uint8))
    assert signs_taken(packed) == [True, True]
    floats = [m for m in packed.layers if isinstance(m, Conv2d | torch.nn.Linear)]
    assert floats == [packed.layers[0], packed.layers[-1]]
