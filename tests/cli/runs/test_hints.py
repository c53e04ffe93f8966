"""Each command that is printed runs as it is printed."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.recipes.test_speech import FEATURES, KALDI, LABELS
from tests.cli.tiny import TINY, TINY_GO, TINY_IMAGES, TINY_SPEECH
from tests.go.records import write_games
from tests.images import write_classes
from tests.speech import write_kaldi, write_recordings
from torchnerv.cli.runs.hints import command_for

OWN, SHORT = "tests.cli.own", "trainer.max_steps=1"
pytestmark = pytest.mark.filterwarnings("ignore")


def command_in(text):
    """The words after `torchnerv` in the last line, as a shell would pass them."""
    return shlex.split(re.search(r"torchnerv ([a-z]+ checkpoint=.*)", text.splitlines()[-1])[1])


@pytest.mark.parametrize(
    ("keys", "command"),
    [
        ((*TINY, f"model._target_={OWN}.Text"), "sample"),
        ((*TINY_SPEECH, f"model._target_={OWN}.Speech"), "predict"),
        ((*TINY_SPEECH, f"loss._target_={OWN}.Loss"), "predict"),
        ((*TINY_IMAGES, f"data._target_={OWN}.Images"), "export"),
        ((*TINY_GO, f"model._target_={OWN}.Go"), "play"),
        ((*TINY_GO, f"model._target_={OWN}.Board"), "evaluate"),
    ],
    ids=["text", "speech", "loss", "images", "go", "board"],
)
def test_with_the_users_own_classes(cli, monkeypatch, keys, command):
    writers = {"predict": write_recordings, "export": lambda: write_classes("images", 4)}
    writers.get(command, write_games)()
    monkeypatch.setattr("builtins.input", lambda _: "quit")
    for _ in range(2):  # the second time, the first output exists
        words = command_in(cli("train", *keys, SHORT, "output_dir=a run, it's").out)
        assert (words[0], words[-1]) == (command, "trust_checkpoint=true")
        cli(*words)
    written = [*Path().glob("labels*"), *Path().glob("model*")]
    assert len(written) == 2 * (command in writers)


def test_each_trial_of_a_sweep_has_its_own_output(cli):
    write_recordings()
    printed = cli("train", "-m", *TINY_SPEECH, SHORT, "seed=1,2").out
    for line in re.findall("Use it.*", printed):
        cli(*command_in(line))
    assert len([*Path("run").glob("*/labels.csv")]) == 2


def test_with_pipes(cli):
    write_recordings()
    write_kaldi("x.ark", FEATURES)
    write_kaldi("y.ark", LABELS)
    piped = ("data.path=ark:cat x.ark |", "data.allow_pipes=true")
    words = command_in(cli("train", *TINY_SPEECH, *KALDI, *piped, SHORT).out)
    assert words[2:] == ["output=labels.csv", "data.allow_pipes=true"]
    assert "Wrote 12 utterances" in cli(*words).err
    assert "allow_pipes" not in command_for("predict", Path("run"), trust=False)


def test_any_folder_name_and_the_hint_of_predict(cli, train, refused):
    assert command_in(train(SHORT).out) == ["sample", "checkpoint=run"]
    folder, expected = Path("run"), cli("sample", "checkpoint=run", "seed=0", "length=5").out
    for name in ("null", "???", "'a'", '"b', "~", "-m", "[a,b]", "$x ${y} \\${z}", "a=b\\", "1e3"):
        folder = folder.rename(name)
        assert cli(*command_in(command_for("sample", folder)), "seed=0", "length=5").out == expected
    hint = command_in(refused(cli, "predict", f"checkpoint={folder}", "output=a.csv"))
    assert cli(*hint, "seed=0", "length=5").out == expected


def test_in_a_shell_that_lacks_the_python_path(train, monkeypatch):
    Path("my code").mkdir()
    Path("my code/my_text.py").write_text("from torchnerv.models import CharRNN as Model\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend("my code")
        patch.setenv("PYTHONPATH", "my code")
        line = train(SHORT, "model._target_=my_text.Model").out.splitlines()[-1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = f"{line.removeprefix('More text:')} length=7"
    found = subprocess.run(
        command, shell=True, env=os.environ | {"PATH": path}, capture_output=True
    )
    assert (found.returncode, len(found.stdout.decode())) == (0, 8)
