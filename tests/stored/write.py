"""Writes small runs with the installed release, for every later one to open. Never edit old ones.

python -m tests.stored.write FOLDER
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import torch

import torchnerv
from tests.cli.tiny import CORPUS, TINY, TINY_GO, TINY_IMAGES, TINY_LSTM, TINY_SPEECH
from tests.go.records import write_games
from tests.images import write_classes
from tests.speech import write_recordings
from torchnerv.cli.main import main
from torchnerv.serialization.checkpoint import KEY

NARROW = ("0.out_channels=4", "3.in_channels=4", "3.out_channels=4")
NARROW += ("5.in_channels=4", "5.out_channels=4")
RUNS = {
    "text": (*TINY, "model.hidden_size=4"),
    "speech": (*TINY_SPEECH, "model.hidden_sizes=[4]"),
    "network": TINY_LSTM,
    "images": (*TINY_IMAGES, *(f"model.layers.{key}" for key in NARROW)),
    "go": (*TINY_GO, "model.depth=2", "model.binary=true"),
}


def write_data():
    Path("text.txt").write_text(CORPUS, "utf-8")
    write_recordings()
    write_classes("images")
    write_games()


def examples():
    return {
        "text": torch.randint(5, (6, 2)),
        "speech": torch.randn(2, 11, 8),
        "network": torch.randn(9, 2, 8),
        "images": torch.randint(256, (2, 3, 10, 10), dtype=torch.uint8),
        "go": torch.randint(13, (1, 19, 19), dtype=torch.uint8),
    }


def _relative(value):
    if isinstance(value, dict):
        return {key: _relative(inner) for key, inner in value.items()}
    return value.removeprefix(f"{Path.cwd()}/") if isinstance(value, str) else value


def _command(*arguments):
    sys.argv = ["torchnerv", *arguments]
    main()


if __name__ == "__main__":
    (folder := Path(sys.argv[1]).absolute()).mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), torch.no_grad():
        write_data()
        calls = {}
        for name, inputs in examples().items():
            with torch.enable_grad():
                _command("train", *RUNS[name], "trainer.max_steps=2", f"output_dir={name}-run")
            contents = torch.load(f"{name}-run/checkpoints/last.ckpt")
            contents[KEY]["config"] = _relative(contents[KEY]["config"])
            torch.save(contents, file := folder / f"{name}.ckpt")
            _command("export", f"checkpoint={file}", f"output={file.with_suffix('.safetensors')}")
            calls[name] = inputs, torchnerv.load(file)(inputs)
        torch.save(calls, folder / "calls.pt")
