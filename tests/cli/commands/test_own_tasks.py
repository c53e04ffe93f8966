"""The commands give what a task of the user's own scores, or refuse."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import torchnerv
from tests.cli.own import SIZES, X
from tests.cli.tiny import TINY_IMAGES, TINY_SPEECH, TRUSTED, metrics
from tests.images import write_classes
from tests.speech import write_recordings
from torchnerv.data.readers.image_folder import decode, image_files
from torchnerv.serialization.checkpoint import Checkpoint

TASKS = "tests.cli.own_tasks"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def line(fit):
    """Trains a linear regression under a task, and returns it as a function."""

    def run(task):
        keys = {"loss": "torch.nn.MSELoss", "targets": "values", "load": False}
        fit("Linear", "rows", f"task._target_={TASKS}.{task}", **keys)
        weight, bias = Checkpoint.read("run").weights.values()
        np.save("new.npy", 2 * X)
        return lambda x: x @ weight.T + bias

    return run


@pytest.mark.parametrize(
    "task", ["InHook", "InStep", "InPlace", "Wrapping", "Remembering", "ByHand"]
)
def test_a_task_that_scales(line, predict, cli, refused, task):
    model, shift = line(task), 5 * (task == "ByHand")
    assert json.loads(cli("evaluate", *TRUSTED).out) == pytest.approx(metrics("run"))
    torch.testing.assert_close(predict("a.npy"), model(X / 100) + shift)
    torch.testing.assert_close(predict("a.csv", "data.path=new.npy")[1], model(X / 50) + shift)
    for output in ("m.onnx", "m.safetensors"):
        assert f"{task} does not score" in refused(cli, "export", *TRUSTED, f"output={output}")
        assert not Path(output).exists()


def test_a_task_that_reorders_the_outputs(line, predict, cli, refused):
    model = line("Reordering")
    torch.testing.assert_close(predict("a.npy"), model(X)[:, [1, 0, 2]])
    assert "does not score" in refused(cli, "export", *TRUSTED, "output=m.safetensors")


@pytest.mark.parametrize("task", ["Plain", "Transposing"])
def test_a_task_that_changes_nothing_is_exported(line, predict, cli, task):
    model = line(task)
    torch.testing.assert_close(predict("a.npy", "data.path=new.npy"), model(2 * X))
    cli("export", *TRUSTED, "output=m.safetensors")
    torch.testing.assert_close(torchnerv.load("m.safetensors", True)(X), model(X))


@pytest.mark.parametrize("task", ["Clamping", "ClampingOutputs"])
def test_a_change_that_the_example_does_not_show(line, cli, refused, task):
    line(task)
    assert "without_task=true" in refused(cli, "export", *TRUSTED, "output=m.safetensors")
    assert "Wrote" in cli("export", *TRUSTED, "output=m.safetensors", "without_task=true").err


@pytest.mark.parametrize(("task", "cause"), [("Unmatched", "matched"), ("Peeking", "NaN")])
def test_values_that_cannot_be_seen_are_refused(line, predict, refused, task, cause):
    line(task)
    said = refused(predict, "a.npy", "data.path=new.npy")
    assert (cause in said, "give it a predict_step" in said) == (True, True)


def test_predict_step_then_gives_them(line, predict):
    model = line("Predicting")
    torch.testing.assert_close(predict("a.npy"), model(X) / 100)


def test_the_state_is_carried(fit, predict):
    model = fit("Recurrent", "sequences", f"task._target_={TASKS}.InStep", targets="classes")
    expected = torch.cat([model(x / 100)[0] for x in X.split(SIZES) if len(x)])
    torch.testing.assert_close(predict("a.npy", "+data.targets=false"), expected)


def test_a_loader_of_bare_inputs(fit, predict):
    options = {"scale": 1, "loader": "bare"}
    model = fit("Linear", "Plain", f"task._target_={TASKS}.InStep", options=options)
    torch.testing.assert_close(predict("a.npy"), model(X[:5] / 100))


def test_images(cli, refused):
    write_classes("images", 4)
    cli("train", *TINY_IMAGES, "trainer.max_steps=1", f"task._target_={TASKS}.Inverting")
    cli("predict", *TRUSTED, "data.path=images", "output=a.csv")
    model = torchnerv.load("run")
    images = torch.from_numpy(decode(image_files(Path("images")), model.facts.shape))
    rows = csv.DictReader(Path("a.csv").read_text("utf-8").splitlines())
    expected = model(255 - images).softmax(1).amax(1).tolist()
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected, abs=1e-4)
    assert "does not score" in refused(cli, "export", *TRUSTED, "output=m.safetensors")
    keys = "trainer.max_steps=1", f"task._target_={TASKS}.Counting", "output_dir=other"
    cli("train", *TINY_IMAGES, *keys)
    cli("export", "checkpoint=other", "trust_checkpoint=true", "output=m.safetensors")


def test_speech(cli):
    write_recordings()
    cli("train", *TINY_SPEECH, "trainer.max_steps=1", f"task._target_={TASKS}.Louder")
    cli("predict", *TRUSTED, "output=own.ark")
    contents = Checkpoint.read("run").contents
    contents["torchnerv"]["config"]["task"]["_target_"] = "torchnerv.tasks.FrameClassifier"
    (mean,) = (x for name, x in contents["state_dict"].items() if name.endswith(".mean"))
    mean -= 3
    torch.save(contents, "moved.ckpt")
    cli("predict", "checkpoint=moved.ckpt", "output=moved.ark")
    own, moved = (torchnerv.data.KaldiReader(f"{name}.ark") for name in ("own", "moved"))
    torch.testing.assert_close([*own], [*moved], atol=1e-4, rtol=0)


def test_images_of_16_bits_reach_the_model_whole(cli):
    for number in range(20):
        (folder := Path("images", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((8, 8), 10 * number, np.uint16)).save(folder / f"{number}.png")
    cli("train", *TINY_IMAGES, "trainer.max_steps=1")
    cli("predict", *TRUSTED, "data.path=images", "output=a.csv")
    model = torchnerv.load("run")
    rows = [*csv.DictReader(Path("a.csv").read_text("utf-8").splitlines())]
    values = torch.tensor([10 * int(Path(row["path"]).stem) / 257 for row in rows])
    expected = model(values.view(-1, 1, 1, 1).expand(-1, *model.facts.shape)).softmax(1).amax(1)
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected.tolist(), abs=1e-4)
    assert expected.max() - expected.min() > 1e-3
