from pathlib import Path

import pytest
import yaml

import torchnerv
from tests.cli.tiny import TINY_BINARY_SPEECH, TINY_GO, TINY_IMAGES, TINY_LSTM, TINY_SPEECH, metrics
from tests.effects import TINY_EFFECT, write_pair
from tests.go.records import write_games
from tests.images import write_classes
from tests.speech import write_recordings
from tests.tables import TINY_FORECAST, write_table
from tests.words import TINY_SPOTTER, write_words
from torchnerv.cli.main import COMMANDS, config_folder

CHOICES = sorted(f"{path.parent.name}={path.stem}" for path in config_folder().glob("*/*.yaml"))
IMAGE_CHOICES = "images", "binary_cnn", "binary_net", "cifar10", "alexnet"
SIGNALS = {
    "effect": (write_pair, TINY_EFFECT),
    "forecast": (write_table, TINY_FORECAST),
    "spotter": (write_words, TINY_SPOTTER),
}
NARROW_ALEXNET = ("model.layers.11.out_features=8", "model.layers.14.out_features=8")


@pytest.mark.parametrize("choice", CHOICES)
def test_every_config_trains_and_opens_without_trust(cli, train, choice):
    if "speech" in choice:
        write_recordings()
        dnn = TINY_BINARY_SPEECH if "binary" in choice else TINY_SPEECH
        cli("train", *(TINY_LSTM if "lstm" in choice else dnn), choice, "trainer.max_steps=2")
    elif (signal := choice.partition("=")[2]) in SIGNALS:
        write, keys = SIGNALS[signal]
        write()
        cli("train", *keys, choice, "trainer.max_steps=2")
    elif choice.endswith("=go"):
        write_games()
        cli("train", *TINY_GO, choice, "trainer.max_steps=2")
    elif (name := choice.partition("=")[2]) in IMAGE_CHOICES:
        write_classes("images", 4)
        experiment = "binary_cnn" if name == "images" else name
        small = ("data.size=72", "model.crop=67", *NARROW_ALEXNET) * (name == "alexnet")
        cli(
            "train", *TINY_IMAGES, f"experiment={experiment}", choice, *small, "trainer.max_steps=2"
        )
    else:
        train(choice, "trainer.max_steps=2", "trainer.strategy=auto")
    cli("train", "checkpoint=run", "trainer.max_steps=3", "output_dir=run")
    precision = ["trainer.precision=bf16-mixed"] if "bf16" in choice else []
    assert yaml.safe_load(cli("evaluate", "checkpoint=run", *precision).out) == metrics("run")


def test_every_top_level_config_is_a_command():
    assert {path.stem for path in config_folder().glob("*.yaml")} == {*COMMANDS, "command"}


def test_the_default_is_singas_recipe(cli):
    cli("train", "trainer.max_steps=1", "data.val_fraction=0.001", "output_dir=run")
    config, model = yaml.safe_load(Path("run/config.yaml").read_text()), torchnerv.load("run")
    assert repr(model.gru) == f"GRU({len(model.vocabulary)}, 512, bias='input')"
    expected = {
        "model": {"init_range": 0.08},
        "data": {"path": None, "batch_size": 50, "chunk_size": 50},
        "optimizer": {"_target_": "torch.optim.RMSprop", "lr": 0.002, "alpha": 0.95},
        "scheduler": {"step_size": 2000, "gamma": 0.97},
        "trainer": {"gradient_clip_val": 5, "gradient_clip_algorithm": "value"},
    }
    assert {
        name: {key: config[name][key] for key in keys} for name, keys in expected.items()
    } == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_help(cli, command):
    assert command in cli("--help").out
    text = cli(command, "--help").out
    assert text.startswith(f"usage: torchnerv {command} ")
    assert "checkpoint=PATH" in text
