import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torchnerv
from tests.cli.tiny import TINY, metrics
from tests.helpers import python


@pytest.fixture(autouse=True)
def _trained(_in_a_folder_with_text, train, tmp_path_factory, monkeypatch):
    """One run, which is put back for each test into the folder that its checkpoint names."""
    folder, kept = (tmp_path_factory.getbasetemp() / name for name in ("trained", "kept"))
    shutil.rmtree(folder, ignore_errors=True)
    monkeypatch.chdir(shutil.copytree(kept if kept.exists() else ".", folder))
    if not kept.exists():
        train()
        shutil.copytree(folder, kept)


def test_evaluate_repeats_the_runs_figures_from_any_folder(cli, monkeypatch):
    monkeypatch.chdir("run")
    assert json.loads(cli("evaluate", "checkpoint=checkpoints/last.ckpt").out) == metrics(".")
    assert json.loads(cli("evaluate", "checkpoint=.", "data.path=../text.txt").out) == metrics(".")


def test_evaluate_scores_all_of_another_text(cli):
    text = "the cat sat on the mat.\n" * 9
    Path("other.txt").write_text(text)
    printed = cli("evaluate", "checkpoint=run", "data.path=other.txt", "data.batch_size=1")
    model = torchnerv.load("run")
    ids = model.vocabulary.encode(text).long()
    logits, _ = model(ids[:-1])
    assert json.loads(printed.out) == pytest.approx(
        {
            "val/loss": F.cross_entropy(logits, ids[1:]).item(),
            "val/accuracy": (logits.argmax(-1) == ids[1:]).float().mean().item(),
        }
    )


def test_evaluate_of_an_edited_training_text(cli, refused):
    with Path("text.txt").open("a") as file:
        file.write("the cat")
    for given in ([], ["data.path=text.txt"]):
        said = cli("evaluate", "checkpoint=run", *given).err
        assert "has changed since training" in said
        assert "on the last 109 characters" in said
    Path("text.txt").write_text(Path("text.txt").read_text("utf-8")[:1000], "utf-8")
    assert "data that was trained on" in refused(cli, "evaluate", "checkpoint=run")
    assert "the last 500" in cli("evaluate", "checkpoint=run", "data.val_fraction=0.5").err


@pytest.mark.parametrize("prompt", ["你好", "a, b #1", "1e3", " the ", "mat.\nthe", ""])
def test_the_prompt_arrives_whole(cli, prompt):
    text = cli("sample", "checkpoint=run", f"prompt={prompt}", "length=9").out
    assert (text[: len(prompt)], len(text)) == (prompt, len(prompt) + 10)


def test_sample_seeds(cli):
    seeds = (0, 0, 1, "null", "null")
    texts = [cli("sample", "checkpoint=run", f"seed={seed}", "length=40").out for seed in seeds]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sample"], "checkpoint=... is required"),
        (["sample", "checkpoint=run", "prompt=null"], "'l' (U+006C)"),
        (["sample", "checkpoint=run", "temperature=-1"], "temperature must be"),
        (["sample", "checkpoint=run", "length=many"], "length must be"),
        (["evaluate", "checkpoint=nowhere"], "no checkpoint at nowhere"),
        (["train", "model.backend=cudnn", *TINY, "output_dir=other"], "cannot serve this call"),
        (["fit"], "choose from train"),
    ],
)
def test_mistakes(cli, refused, arguments, message):
    assert message in refused(cli, *arguments)


@pytest.mark.parametrize(
    ("command", "section"),
    [
        ("sample", "model"),
        *[("evaluate", section) for section in ("model", "loss", "data", "task")],
        *[("train", section) for section in ("model", "data", "optimizer", "scheduler", "trainer")],
    ],
)
def test_no_command_runs_a_strangers_target(cli, refused, command, section):
    contents = torch.load("run/checkpoints/last.ckpt")
    contents["torchnerv"]["config"][section] = {"_target_": "os.mkdir", "_args_": ["made"]}
    torch.save(contents, "strange.ckpt")
    assert "trust_checkpoint=true" in refused(cli, command, "checkpoint=strange.ckpt")
    assert not Path("made").exists()


def test_a_users_own_model_opens_with_trust(cli, train, refused):
    train("model._target_=torchnerv.models.char_rnn.CharRNN", "output_dir=own")
    assert "trust_checkpoint=true" in refused(cli, "evaluate", "checkpoint=own")
    printed = cli("evaluate", "checkpoint=own", "trust_checkpoint=true")
    assert json.loads(printed.out) == metrics("own")


def test_load_needs_neither_hydra_nor_lightning():
    code = "import sys, torchnerv; torchnerv.load('run'); print(*sys.modules)"
    loaded = set(python("-c", code, cwd=".").stdout.split())
    assert "torchnerv.nn" in loaded
    assert not loaded & {"hydra", "omegaconf", "lightning"}
