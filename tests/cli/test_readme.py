"""The README's commands, cut short, and the pages whose Python uses their files."""

import gzip
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from tests.cli.tiny import CORPUS
from tests.effects import write_pair
from tests.helpers import ROOT
from tests.images import write_classes
from tests.speech import utterances, write_kaldi
from tests.stored.write import write_data
from tests.tables import write_table
from tests.test_docs import run


@pytest.mark.filterwarnings("ignore")
def test_the_commands_and_then_the_pages(cli, monkeypatch):
    write_data()
    write_classes("photos")
    Path("book.txt").write_text(2 * CORPUS + "Once upon", "utf-8")
    shutil.copy("manifest.csv", "new.csv")
    write_pair("input.wav", "output.wav")
    write_table("sensors.csv")
    monkeypatch.setattr("builtins.input", lambda _: "quit")
    commands = re.findall(r"^torchnerv (.*)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    for command, *keys in (shlex.split(line, comments=True) for line in commands):
        cli(command, *keys, *(["trainer.max_steps=1"] if command == "train" else []))
    assert {run.name for run in Path("runs").iterdir()} == {
        "book",
        "words",
        "photos",
        "pedal",
        "sensors",
        "spot",
        "go",
    }
    _, names = run("checkpoints.md")
    assert len(names["logits"]) == len("Once upon")
    torch.testing.assert_close(names["task"].model.state_dict(), names["model"].state_dict())
    assert len(run("images.md")[1]["names"]) == 2
    shutil.copy("audio/mid5.wav", "word.wav")
    _, names = run("speech.md")
    assert names["data"].facts.outputs == 3
    assert any(block["inputs"].tolist() == names["same"].tolist() for block in names["data"].val)
    torch.testing.assert_close(names["features"].numpy(), names["same"], rtol=0, atol=5e-4)
    assert run("text.md")[1]["task"].global_step == 20


def test_the_readers_page():
    features, labels = utterances()
    for folder in ("data/train", "exp/ali"):
        Path(folder).mkdir(parents=True)
    write_kaldi("data/train/feats.ark", features)
    alignments = Path(write_kaldi("ali.ark", labels)).read_bytes()
    Path("exp/ali/pdf.1.gz").write_bytes(gzip.compress(alignments))
    (batch, *_) = run("readers.md")[1]["buffer"]
    assert batch["inputs"].shape == (256, 4)
