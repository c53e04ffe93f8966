import csv
import json
import shlex
import tarfile
from pathlib import Path

import kaldi_native_io as kaldi
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torchnerv
from tests.cli.tiny import TINY_LSTM, TINY_SPEECH, metrics
from tests.speech import utterances, write_kaldi, write_recordings, write_wave
from torchnerv.data import AudioReader

FEATURES, LABELS = utterances()
KALDI = ("data.path=scp:x.scp", "data.labels=y.ark", "data.context=[1,2]", "optimizer.lr=0.02")


@pytest.fixture
def train(cli):
    write_recordings()
    write_kaldi("x.ark", FEATURES)
    write_kaldi("y.ark", LABELS)
    return lambda *arguments: cli("train", *TINY_SPEECH, *arguments)


@torch.no_grad()
def outputs(features, before=5, after=5):
    """The model of `run` on one utterance, spliced in the plain way."""
    padded = torch.from_numpy(np.pad(features, ((before, after), (0, 0)), "edge"))
    return torchnerv.load("run")(padded.unfold(0, before + 1 + after, 1).transpose(1, 2))


def table(path):
    return list(csv.reader(Path(path).read_text("utf-8").splitlines()))


def archive(path):
    with kaldi.SequentialFloatMatrixReader(f"ark:{path}") as reader:
        return {key: torch.tensor(matrix) for key, matrix in reader}


def test_metrics_are_those_of_the_stored_model(cli, train, monkeypatch):
    printed = train("trainer.max_steps=2", "optimizer.lr=0.005", "+loss.weight=[1,2,5]")
    assert "frames/s" in printed.err
    reader, facts = AudioReader("manifest.csv", num_bins=8), torchnerv.load("run").facts
    rows = np.concatenate([reader[i]["inputs"] for i in reader.splits["train"]])
    torch.testing.assert_close(torchnerv.load("run").normalize.mean, torch.tensor(rows.mean(0)))
    logits = [outputs(reader[i]["inputs"]) for i in reader.splits["val"]]
    labels = [facts.classes.index(name) for name in ("low", "low", "mid", "mid", "high", "high")]
    targets = torch.tensor(labels).repeat_interleave(torch.tensor([len(x) for x in logits]))
    expected = {
        "val/loss": F.cross_entropy(torch.cat(logits), targets, torch.tensor([1.0, 2, 5])).item(),
        "val/accuracy": (torch.cat(logits).argmax(1) == targets).float().mean().item(),
        "val/utterance_accuracy": np.mean(
            np.equal([x.log_softmax(1).sum(0).argmax() for x in logits], labels)
        ),
    }
    assert 0 < expected["val/utterance_accuracy"] < 1
    assert metrics("run") == pytest.approx(expected)
    monkeypatch.chdir("audio")
    for given in ("data.batch_size=7", "data.path=../manifest.csv"):
        assert json.loads(cli("evaluate", "checkpoint=../run", given).out) == pytest.approx(
            expected
        )


def test_predicts_labels_that_stay_text(cli, train, refused):
    Path("manifest.csv").write_text(Path("manifest.csv").read_text().replace(",mid,", ",=1+1,"))
    command = shlex.split(train("optimizer.lr=0.02").out.rpartition("torchnerv ")[2])
    cli(*command, "data.split=dev")
    assert table("labels.csv")[:2] == [["key", "label"], ["audio/low4.wav", "low"]]
    assert "overwrite=true" in refused(cli, *command)
    write_wave("@new one.wav", 1000)
    write_wave("short.wav", 1000, 10)
    Path("new.csv").write_text("path\nshort.wav\n@new one.wav\n")
    cli(*command, "data.path=new.csv", "overwrite=true")
    assert table("labels.csv")[1:] == [["short.wav", ""], ["'@new one.wav", "'=1+1"]]
    cli(*command, "data.path=new.csv", "output=out/frames.csv", "level=frame")
    assert table("out/frames.csv")[-1] == ["'@new one.wav", "15", "'=1+1"]
    for arguments, message in (
        (["output=new.csv", "overwrite=true"], "is part of the data"),
        (["output=out/new.ark"], "has a space, which a Kaldi key cannot"),
        (["output=a.ark", "subtract_priors=no"], "must be true or false"),
        (["output=a.ark", "data.batch_size=x"], "must be a whole number"),
        (["output=new.txt"], "must end in .csv"),
        (
            ["output=out/a.csv", "data.path=x.ark"],
            "width 4, and the model's training data of width 8",
        ),
    ):
        assert message in refused(cli, *command, "data.path=new.csv", *arguments)
    assert [file.name for file in Path("out").iterdir()] == ["frames.csv"]


def test_posteriors_for_a_decoder(cli, train):
    write_kaldi("val.ark", {"u1": FEATURES["u1"]})
    train(*KALDI, "data.val_path=[val.ark]", "data.num_classes=4")
    assert metrics("run").keys() == {"val/loss", "val/accuracy"}
    assert metrics("run")["val/accuracy"] > 0.95
    cli("predict", "checkpoint=run", "output=post.ark")
    cli("predict", "checkpoint=run", "output=like.ark", "subtract_priors=true")
    cli("predict", "checkpoint=run", "output=labels.csv")
    expected = {key: outputs(rows, 1, 2).log_softmax(1) for key, rows in FEATURES.items()}
    torch.testing.assert_close(archive("post.ark"), expected)
    counts = np.bincount(np.concatenate(list(LABELS.values())))
    priors = torch.tensor([*np.log(counts / counts.sum()), 0]).float()
    torch.testing.assert_close(archive("like.ark"), {k: v - priors for k, v in expected.items()})
    assert [int(row[2]) for row in table("labels.csv")[1:21]] == expected["u0"].argmax(1).tolist()


@torch.no_grad()
def streamed(features, chunk):
    """The model of `run` on one utterance, which it answers two frames late."""
    model, state, found = torchnerv.load("run"), None, []
    for x in torch.from_numpy(np.pad(features, ((0, 2), (0, 0)), "edge")).split(chunk):
        outputs, state = model(x[:, None], state)
        found.append(outputs["logits"][:, 0])
    return torch.cat(found)[2:].log_softmax(1)


def test_the_lstm_streams_and_is_scored_on_every_frame(cli, train):
    data = ("data.path=x.ark", "data.labels=y.ark", "data.val_path=x.ark", "optimizer.lr=0.03")
    assert "% padding" in cli("train", *TINY_LSTM, *data, "trainer.max_epochs=4").err
    whole = {key: streamed(rows, 1000) for key, rows in FEATURES.items()}
    for chunk in (1, 7):
        torch.testing.assert_close(streamed(FEATURES["u2"], chunk), whole["u2"])
    scores, targets = (
        torch.cat(list(whole.values())),
        torch.tensor(np.concatenate(list(LABELS.values()))),
    )
    assert metrics("run")["val/loss"] == pytest.approx(F.nll_loss(scores, targets).item(), rel=1e-5)
    assert metrics("run")["val/accuracy"] > 0.9
    write_kaldi("new.ark", {"empty": np.zeros((0, 0), "f"), **FEATURES})
    cli("predict", "checkpoint=run", "data.path=new.ark", "output=post.ark")
    torch.testing.assert_close(archive("post.ark"), {"empty": torch.zeros(0, 0), **whole})


def test_the_lstm_is_its_equations(cli, train):
    cli("train", *TINY_LSTM, "trainer.max_steps=5", "optimizer.lr=0.1")
    net, x = torchnerv.load("run"), torch.randn(6, 2, 8)
    at = net.layers

    def spliced(rows, delays):
        return torch.cat([F.pad(rows, (0, 0, 0, 0, d, 0))[:6] for d in delays], -1)

    low = at["near_mix"](spliced(at["norm"](x), (4, 3, 2, 1, 0))).relu()
    r, c, logits = torch.zeros(2, 4), torch.zeros(2, 6), []
    for front in at["far_mix"](spliced(low, (6, 3, 0))).relu():
        i, f, g, o = (at[f"{gate}_mix"](torch.cat([front, r], 1)) for gate in "ifgo")
        c = (f + at["f_peep"](c)).sigmoid() * c + (i + at["i_peep"](c)).sigmoid() * g.tanh()
        logits.append(at["logits"](r := at["r"]((o + at["o_peep"](c)).sigmoid() * c.tanh())))
    torch.testing.assert_close(net(x)[0]["logits"], torch.stack(logits))


def test_a_regression_needs_only_another_loss(cli, train, refused):
    write_kaldi("y.ark", {key: rows[:, :1] - rows[:, 1:2] for key, rows in FEATURES.items()})
    assert "loss._target_=torch.nn.MSELoss" in refused(train, *KALDI)
    train(*KALDI, "loss._target_=torch.nn.MSELoss", "trainer.max_epochs=8", "data.context=0")
    assert metrics("run") == {"val/loss": pytest.approx(0, abs=0.15)}  # the variance is 6
    cli("predict", "checkpoint=run", "output=values.ark")
    torch.testing.assert_close(archive("values.ark")["u0"], outputs(FEATURES["u0"], 0, 0))
    assert "this loss needs numbers" in refused(
        train, "loss._target_=torch.nn.L1Loss", "output_dir=other"
    )


@pytest.mark.parametrize("recipe", [TINY_SPEECH, TINY_LSTM], ids=["dnn", "lstm"])
def test_a_regression_learns_large_targets_and_gives_their_units(cli, train, recipe):
    prices = {"low": 80_000, "mid": 100_000, "high": 130_000}
    rows = [row.split(",") for row in Path("manifest.csv").read_text().split()[1:]]
    lines = [f"{path},{prices[label]},{split}\n" for path, label, split in rows]
    Path("manifest.csv").write_text("path,label,split\n" + "".join(lines))
    command = ("loss._target_=torch.nn.MSELoss", "optimizer.lr=0.03", "trainer.max_epochs=12")
    cli("train", *recipe, *command)
    assert 1e3 < metrics("run")["val/loss"] < 8000**2  # the deviation is 20,500
    assert json.loads(cli("evaluate", "checkpoint=run").out) == pytest.approx(metrics("run"))
    assert "holds this run, finished" in cli("train", *recipe, *command).err

    cli("export", "checkpoint=run", "output=m.safetensors")
    for output, level in [("a.csv", "null"), ("a.npy", "null"), ("b.csv", "frame")]:
        given = (f"output={output}", f"level={level}", "data.path=manifest.csv")
        cli("predict", "checkpoint=m.safetensors", *given)
    (header, *found), values = table("a.csv"), np.load("a.npy")
    assert (header, [key for key, _ in found]) == (["key", "value"], [row[0] for row in rows])
    np.testing.assert_equal(np.array([row[1:] for row in found], "f"), values)
    np.testing.assert_allclose(values[:, 0], [prices[row[1]] for row in rows], atol=8000)
    frames = [float(value) for key, _, value in table("b.csv") if key == rows[0][0]]
    assert (len(frames), np.mean(frames)) == (16, pytest.approx(values[0, 0]))


def test_speakers_in_evaluation_and_prediction(cli, train, refused):
    Path("utt2spk").write_text("".join(f"{key} s{i % 2}\n" for i, key in enumerate(FEATURES)))
    train(*KALDI, "data.utt2spk=utt2spk")
    write_kaldi("loud.ark", {f"v{key}": 3 * rows + 50 for key, rows in FEATURES.items()})
    write_kaldi("loud_y.ark", {f"v{key}": ids for key, ids in LABELS.items()})
    Path("new2spk").write_text("".join(f"v{key} new\n" for key in FEATURES))
    other = ("checkpoint=run", "data.path=loud.ark")
    assert "no speaker for 'vu0'" in refused(cli, "predict", *other, "output=a.csv")
    printed = cli("evaluate", *other, "data.labels=loud_y.ark", "data.utt2spk=new2spk")
    assert json.loads(printed.out)["val/accuracy"] > 0.95
    assert "12 utterances of 300 frames" in printed.err


@pytest.mark.parametrize(
    "command", [("evaluate",), ("predict", "output=a.ark"), ("train", "trainer.max_steps=9")]
)
def test_a_checkpoint_cannot_switch_pipes_on(cli, train, refused, command):
    piped = ("data.path=ark:touch ran; cat x.ark |", "data.allow_pipes=true")
    train(*KALDI, *piped, "trainer.max_steps=1")
    Path("ran").unlink()
    Path("elsewhere").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHNERV_CACHE", "elsewhere")
        assert "is a shell command" in refused(cli, *command, "checkpoint=run")
        assert not Path("ran").exists()
        cli(*command, "checkpoint=run", "data.allow_pipes=true")
    assert Path("ran").exists()


def test_labels_from_another_manifest_and_a_last_batch_of_one(train):
    Path("other.csv").write_text(Path("manifest.csv").read_text().replace(",mid,", ",low,"))
    train("data.labels=other.csv", "trainer.max_steps=1")
    assert torchnerv.load("run").facts.classes == ["high", "low"]
    options = ("model.batch_norm=true", "data.val_path=x.ark", "data.batch_size=23")  # 300 frames
    assert "val/loss" in train(*KALDI, *options, "trainer.max_epochs=1", "output_dir=other").out


def test_edited_data_restarts_the_epoch(cli, train):
    train(*KALDI, "trainer.max_steps=3")
    write_kaldi("y.ark", LABELS | {"u5": LABELS["u5"][::-1]})
    with pytest.warns(UserWarning, match="the epoch restarts.*: data"):
        cli("train", "checkpoint=run", "trainer.max_steps=5")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("data.path=null", "data.path=... is required"),
        ("data.path=audio/low0.wav", "list the recordings in a CSV file"),
        ("data.context=[5]", "data.context is the rows before and after"),
        ("data.buffer_size=8", "cannot hold one batch"),
        ("data.num_bins=1", "num_bins must be from 3"),
        ("model.input_size=40", "but the data needs 8"),
        ("model.activation=swish", "activation is one of"),
        ("+loss.weight=[1,2]", "the loss cannot score 3 classes"),
        ("loss._target_=torch.nn.BCEWithLogitsLoss", "the loss cannot score"),
        ("data.drop_last=no", "must be true or false"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_folder(train, refused, argument, message):
    assert message in refused(train, argument)
    assert not Path("run").exists()


@pytest.mark.real_data
def test_the_recipe_learns_spoken_digits(cli, real_data):
    with tarfile.open(real_data / "speech" / "fsdd.tar.gz") as packed:
        packed.extractall(filter="data")
    recipe = ("experiment=speech_dnn", "data.path=fsdd/manifest.csv", "output_dir=run")
    cli("train", *recipe, "trainer.max_epochs=1", "model.hidden_sizes=[256,128]")
    assert metrics("run")["val/utterance_accuracy"] > 0.9


def test_a_network_needs_lanes_and_past_edges(cli, refused):
    write_recordings()
    assert "set data.chunk_size" in refused(cli, "train", *TINY_LSTM, "data.chunk_size=null")
    ahead = ("model.connections.near=[norm,norm@+1]", "trainer.max_steps=2")
    assert "data.label_delay" in refused(cli, "train", *TINY_LSTM, *ahead)
