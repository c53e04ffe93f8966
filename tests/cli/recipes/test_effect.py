import json
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch

import torchnerv
from tests.cli.commands.test_export_c import Compiled
from tests.cli.tiny import assert_same_weights, metrics
from tests.effects import TINY_EFFECT, circuit, save, shifted, sound, write_manifest, write_pair
from torchnerv.data import EffectDataModule

KNOBS = ("data.path=pairs.csv", "data.target=null")


@pytest.fixture
def train(cli):
    write_pair()
    write_manifest()
    return lambda *keys: cli("train", *TINY_EFFECT, "trainer.max_steps=3", *keys)


def evaluated(cli, *keys):
    done = cli("evaluate", "checkpoint=run", *keys)
    return json.loads(done.out), done.err


@pytest.mark.parametrize("level", [1, 1e-4])
def test_it_learns_at_any_level_and_through_silence(cli, train, level):
    x = np.concatenate([sound(), np.zeros(3000), sound(1)])
    save("in.wav", level * x)
    save("out.wav", shifted(circuit(x), -30) / level)
    assert "delay of -32 samples" in train("trainer.max_steps=300", "optimizer.lr=0.03").err
    assert metrics("run")["val/esr"] < 0.03
    save("new.wav", level * sound(2))
    save("heard.wav", shifted(expected := circuit(sound(2)) / level, 500))
    found, said = evaluated(cli, "data.path=new.wav", "data.target=heard.wav")
    assert found["val/esr"] < 0.03
    assert "delay of 498 samples" in said
    said = cli("predict", "checkpoint=run", "data.path=new.wav", "output=o.wav").err
    error = soundfile.read("o.wav")[0][2:] - expected[:-2]
    assert (error**2).sum() / (expected**2).sum() < 0.03
    assert ("a player may clip" in said) == (level < 1)


def test_the_ratio_is_of_sums_over_the_whole_set(cli, train):
    train("data.val_fraction=0.6")
    model = torchnerv.load("run").train()  # which starts from zeros, as after a reset
    data = EffectDataModule("in.wav", "out.wav", warm_up=8, val_fraction=0.6)
    parts = []
    for piece in data.pieces("val"):
        y = torch.from_numpy(piece["targets"])
        both = torch.cat([model(torch.from_numpy(piece["inputs"])[:, None])[0][:, 0] - y, y], 1)
        parts.append(torch.cat([both[8:], both[8:] - 0.85 * both[7:-1]], 1).detach().double())
    e, y, emphasised_e, emphasised_y = torch.cat(parts).T
    esr = (emphasised_e**2).sum() / (emphasised_y**2).sum() + e.mean() ** 2 / (y**2).mean()
    expected = {"val/loss": esr, "val/esr": esr, "val/plain_esr": (e**2).sum() / (y**2).sum()}
    expected = pytest.approx({name: float(value) for name, value in expected.items()}, rel=1e-5)
    assert metrics("run") == expected
    assert evaluated(cli, "data.batch_size=3", "data.chunk_size=5")[0] == expected


def test_resuming_is_exact_and_the_same_command_is_done(cli, train, refused):
    keys = (*KNOBS, "scheduler=step", "data.chunk_size=20")
    train(*keys, "trainer.max_steps=9", "output_dir=whole")
    train(*keys, "trainer.max_steps=4")
    assert "finished at step 4" in train(*keys, "trainer.max_steps=4").err
    cli(
        "train",
        "checkpoint=run",
        "trainer.max_steps=9",
        "output_dir=more",
        "trainer.accelerator=cpu",
    )
    assert_same_weights("whole", "more")
    assert metrics("whole") == metrics("more")
    assert "the model's knobs are" in refused(
        cli, "train", "checkpoint=run", "trainer.max_steps=9", "data.knobs=[]"
    )


def test_changed_recordings_are_not_scored_as_the_runs_own(cli, train, refused):
    train()
    write_pair(seed=5)
    assert "has changed since training" in refused(evaluated, cli)


def test_the_hint_runs_whatever_the_knobs_are_called(cli, train):
    rows = "path,target,Höhe ${x},2\nin0.wav,out0.wav,-1,1e-7\nin1.wav,out1.wav,3,1e-7"
    Path("pairs.csv").write_text(rows, "utf-8")
    cli(*shlex.split(train(*KNOBS).out.rpartition("torchnerv ")[2]))
    assert soundfile.info("processed.wav").frames == 4000


def test_predicting_with_knobs_in_chunks_and_in_stereo(cli, train, refused, monkeypatch):
    train(*KNOBS, "model.cell=lstm")
    monkeypatch.setattr("torchnerv.data.readers.sound._SAMPLES_AT_ONCE", 1500)
    monkeypatch.setattr("torchnerv.cli.recipes.effect._CHUNK", 700)
    save("two.wav", x := np.column_stack([sound(3), np.zeros(4000, np.float32)]))
    command, knobs = (
        ("predict", "checkpoint=run", "data.path=two.wav"),
        "data.knobs=[8]",
    )
    cli(*command, knobs, "output=o.wav")
    model, found = (
        torchnerv.load("run"),
        torch.from_numpy(soundfile.read("o.wav", dtype="float32")[0]),
    )
    expected = model(model.frames(torch.from_numpy(x), [8]), model.initial_state(2, [8]))[0]
    torch.testing.assert_close(found, expected[..., 0])
    assert np.ptp(found[:, 1].numpy()) < 1e-6  # no click

    save("fast.wav", x, 44100)
    for keys, cause in [
        ((), "give a number for each"),
        (("data.knobs=[3,3]",), "give a number for each"),
        (("data.knobs={tone:3}",), "give a number for each"),
        ((knobs.replace("8", "9"),), "from 2.0 to 8.0, not 9"),
        ((knobs, "data.path=fast.wav"), "44100 Hz"),
        ((knobs, "data.path=pairs.csv"), "is a manifest"),
    ]:
        assert cause in refused(cli, *command, "output=no.wav", *keys)
    assert not [*Path().glob("no.*"), *Path().glob("*.partial")]
    shown = refused(cli, *command, "output=o2.wav").partition("as in ")[2]
    cli(*command, "output=o2.wav", *shlex.split(shown))

    Path("other.csv").write_text("take,gain (db),path,target\n7,5,in2.wav,out2.wav")
    own = evaluated(cli, "data.path=other.csv", "data.delay=28")
    assert own[0] == pytest.approx(metrics("run"))
    two = ("data.path=in2.wav", "data.target=out2.wav")
    assert "need a manifest" in refused(evaluated, cli, *two)


@pytest.mark.parametrize("keys", [(), (*KNOBS, "model.cell=lstm")], ids=["plain", "knobs"])
def test_the_exports_start_settled_and_agree_with_the_model(cli, train, keys):
    train(*keys)
    model = torchnerv.load("run").requires_grad_(False)
    inputs = model.frames(torch.from_numpy(np.pad(sound(length=200), (50, 0)))[:, None])
    inputs[100:, :, 1:] = 7
    expected = model(inputs)[0]
    assert np.ptp(expected[:50].numpy()) < 1e-6 < np.ptp(model.train()(inputs)[0][:50].numpy())

    cli("export", "checkpoint=run", "output=m.c")
    code = Compiled()
    sizes = [code.number(name) for name in ("SAMPLE_RATE", "X_SIZE", "Y_SIZE")]
    assert sizes == [8000, 2 if keys else 1, 1]
    assert not keys or code.strings("knobs") == ["gain (db)"]
    code.check(inputs, expected)

    cli("export", "checkpoint=run", "output=m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    first = json.loads(session.get_modelmeta().custom_metadata_map["initial_state"])
    state = {name: np.array(values, np.float32) for name, values in first.items()}
    for chunk, part in zip(inputs.split(70), expected.split(70), strict=True):
        outputs, *after = session.run(None, {"inputs": chunk.numpy()} | state)
        torch.testing.assert_close(torch.from_numpy(outputs), part)
        state = dict(zip(state, after, strict=True))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (("data.target=null",), "with data.target=output.wav"),
        (("data.path=pairs.csv",), "or else only data.path=pairs.csv"),
        (("data.knobs={gain:1}",), "need a manifest"),
        (("data.val_fraction=1",), "nothing is left for training"),
    ],
)
def test_refusals(train, refused, keys, cause):
    assert cause in refused(train, *keys)
    assert not Path("run").exists()
