import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import torch

import torchnerv
from tests.cli.commands.test_export_c import Compiled
from tests.cli.commands.test_export_onnx import assert_agrees, streamed
from tests.cli.tiny import assert_same_weights, metrics
from tests.compiler.backends.c.running import WARNINGS, require
from tests.helpers import ROOT
from tests.words import TINY_SPOTTER, sweep, write_words

ODD = '=${a},"b"'  # a formula, an interpolation and two cells, unless it stays text


def rows(path):
    return [*csv.DictReader(Path(path).read_text("utf-8").splitlines())]


def write_stream(rate=8000):
    """Words at both ends of the file, a repeat and a sound that is no keyword, in faint noise."""
    names, gaps = ["up", "down", "down", "other", "up"], [0, 0.7, 0.4, 2, 0.5]
    parts = [
        x
        for n, gap in zip(names, gaps, strict=True)
        for x in (np.zeros(int(gap * rate)), sweep(n, 0.33, rate))
    ]
    samples = np.concatenate(parts)
    samples += np.random.default_rng(0).normal(0, 0.002, len(samples))
    soundfile.write("long.wav", samples, rate)
    times = np.cumsum([*map(len, parts)]).reshape(-1, 2) / rate
    return [(name, *span) for name, span in zip(names, times, strict=True) if name != "other"]


def test_it_learns_and_its_exports_find_the_same_words(cli):
    write_words()
    learning = (
        "trainer.max_steps=250",
        "data.batch_size=12",
        "model.hidden_size=32",
        "optimizer.lr=0.015",
    )
    cli("train", *TINY_SPOTTER, *learning, "data.keywords=[up,down]")
    assert (metrics("run")["val/found"], metrics("run")["val/false_alarms_per_hour"]) == (1, 0)
    spoken = write_stream()
    cli("predict", "checkpoint=run", "data.path=long.wav", "output=a.csv")
    found = rows("a.csv")
    assert [*found[0]] == ["start", "end", "label", "probability"]
    assert [row["label"] for row in found] == [name for name, *_ in spoken]
    times = [(float(row["start"]), float(row["end"])) for row in found]
    np.testing.assert_allclose(times, [span for _, *span in spoken], rtol=0, atol=0.12)

    samples = np.pad(soundfile.read("long.wav", dtype="float32")[0], (0, 30 * 160))
    steps = torch.from_numpy(samples).unfold(0, 160, 160)[:, None].contiguous()
    expected = torchnerv.load("run")(steps)[0].detach()
    cli("export", "checkpoint=run", "output=m.onnx", "opset=13")
    session = onnxruntime.InferenceSession("m.onnx")
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (facts["classes"][2:], facts["sample_rate"], facts["hop"]) == (["up", "down"], 8000, 160)
    assert_agrees(torch.cat([*streamed(session, facts, steps.tensor_split([1, 30]))]), expected)

    require("cc")
    cli("export", "checkpoint=run", "output=words.c")
    blocks = re.findall(r"```c\n(.*?)```", (ROOT / "docs/signals.md").read_text("utf-8"), re.DOTALL)
    Path("main.c").write_text(next(block for block in blocks if '"words.h"' in block))
    subprocess.run(["cc", *WARNINGS.split(), "main.c", "words.c", "-lm"], check=True)
    printed = subprocess.check_output(["./a.out"], input=samples.tobytes()).decode()
    in_c = [line.split(",") for line in printed.splitlines()]
    assert [row[2] for row in in_c] == [row["label"] for row in found]
    np.testing.assert_allclose(
        np.array(in_c)[:, :2].astype(float).clip(0, spoken[-1][2]), times, atol=1e-3
    )
    np.testing.assert_allclose(
        [float(row[3]) for row in in_c], [float(row["probability"]) for row in found], atol=2e-4
    )


def test_odd_labels_stay_text_at_an_odd_rate(cli):
    write_words(11025, {"up": ODD})
    cli("train", *TINY_SPOTTER, "trainer.max_steps=1")
    cli("train", "checkpoint=run", "output_dir=run", "trainer.max_steps=2")
    cli("export", "checkpoint=run", "output=m.c")
    model, code = torchnerv.load("run"), Compiled()
    assert code.strings("classes")[2:] == model.classes[2:] == [ODD, "down", "other"]
    steps = torch.randn(30, 1, code.number("HOP")) / 10
    code.check(steps, model(steps)[0])
    cli("export", "checkpoint=run", "output=m.safetensors")
    assert_agrees(torchnerv.load("m.safetensors")(steps), model(steps))


def test_resuming_is_exact_within_an_epoch_and_across_epochs(cli):
    write_words()
    keys = *TINY_SPOTTER, "data.chunk_size=700", "~scheduler"  # an epoch has three batches
    cli("train", *keys, "trainer.max_steps=5", "output_dir=whole")
    cli("train", *keys, "trainer.max_steps=2")
    for steps in (4, 5):
        cli("train", "checkpoint=run", "output_dir=run", f"trainer.max_steps={steps}")
    assert_same_weights("run", "whole")
    assert json.loads(cli("evaluate", "checkpoint=run").out) == metrics("whole")
    shutil.copy("manifest.csv", "other.csv")
    assert json.loads(cli("evaluate", "checkpoint=run", "data.path=other.csv").out) == metrics(
        "run"
    )


def test_other_data_is_taken_or_refused_with_the_cause(cli, refused):
    write_words()
    said = cli("train", *TINY_SPOTTER, "trainer.max_steps=1", "model.threshold=0.01").out
    cli(*said.split("Use it:")[1].split()[1:])
    assert Path("words.csv").read_text().startswith("start,end,label,probability,key\n")
    predict = "predict", "checkpoint=run", "data.path=long.wav", "output=a.csv"
    for samples, cause in (([0, np.nan], "a sample of nan"), ([3000], "lie from -1 to 1")):
        soundfile.write("long.wav", np.array(samples, float), 8000, "FLOAT")
        assert cause in refused(cli, *predict)
    write_stream(16000)
    assert "long.wav is at 16000 Hz, but the model at 8000" in refused(cli, *predict)
    assert not Path("a.csv").exists()
    soundfile.write("long.wav", np.zeros(3), 8000)
    cli(*predict)
    assert rows("a.csv") == []
    write_words(16000)
    assert "at 16000 Hz, but the model at 8000" in refused(cli, "evaluate", "checkpoint=run")
    write_words(labels={"up": "(no word)"})
    assert "own classes" in refused(cli, "train", *TINY_SPOTTER, "output_dir=new")
    assert "model.words is" in refused(cli, "train", "checkpoint=run", "trainer.max_steps=2")


def test_another_manifest_is_scored_by_its_own_labels(cli):
    write_words()
    rows = [*csv.DictReader(Path("manifest.csv").read_text().splitlines())]
    Path("labels.txt").write_text("".join(f"{row['path']} {row['label']}\n" for row in rows))
    cli("train", *TINY_SPOTTER, "trainer.max_steps=1", "data.labels=labels.txt")
    Path("other.csv").write_text("path,label\nup1.wav,up\ndown1.wav,noise\n")
    said = cli("evaluate", "checkpoint=run", "data.path=other.csv").err
    assert "1 words and 1 other clips" in said
    assert "warning: no recording there is labelled ['down', 'other']" in said
