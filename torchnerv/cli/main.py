"""Picks the subcommand, hands the other arguments to Hydra, and reports mistakes in one line."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

import torchnerv
from torchnerv.cli import overrides
from torchnerv.errors import UserError

COMMANDS = {
    "train": "Train a model and write a run folder",
    "evaluate": "Print a checkpoint's metrics",
    "sample": "Write text with a character model",
    "predict": "Write labels for speech or images, or posteriors for a decoder",
    "export": "Write a model as safetensors or ONNX, with its binary weights packed",
    "play": "Play Go in the terminal, or as a GTP engine",
}

_USAGE = f"""usage: torchnerv COMMAND [KEY=VALUE ...]

{chr(10).join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())}

Examples:
  torchnerv train
  torchnerv train data.path=book.txt output_dir=runs/book
  torchnerv sample checkpoint=runs/book prompt="Once upon"
  torchnerv train experiment=speech_dnn data.path=manifest.csv output_dir=runs/words
  torchnerv predict checkpoint=runs/words data.path=new.csv output=labels.csv
  torchnerv train experiment=binary_cnn data.path=images output_dir=runs/images
  torchnerv export checkpoint=runs/images output=model.safetensors

`torchnerv COMMAND --help` lists a command's keys."""

# torch.distributed raises these as plain RuntimeErrors.
_LOST_RANK = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


def config_folder() -> Path:
    """`conf` lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(torchnerv.__file__).parent
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


@contextmanager
def _short_errors(debugging: bool) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError, HydraException, OmegaConfBaseException) as error:
        if debugging:
            raise
        sys.exit(f"error: {overrides.in_one_line(error)}")
    except RuntimeError as error:
        if debugging or not (lost := _LOST_RANK.search(str(error))):
            raise
        sys.exit(
            f"error: another rank has stopped ({lost[0]}). The last checkpoint is intact: repeat "
            "the command with its output_dir to go on"
        )


def _resumed_experiment(arguments: list[str]) -> list[str]:
    """The checkpoint's own, since Hydra knows only the keys of the experiment that it composes."""
    typed = dict(argument.partition("=")[::2] for argument in arguments)
    if "experiment" in typed or not typed.get("checkpoint"):
        return []
    from torchnerv.serialization.checkpoint import Checkpoint

    try:
        name = Checkpoint.read(typed["checkpoint"].strip("'\"")).section("name", trust=False)
    except UserError:
        return []  # it is reported once Hydra has parsed the value
    known = [path.stem for path in config_folder().glob("experiment/*.yaml")]
    return [f"experiment={name}"] * (name in known)


def _run(command: str, arguments: list[str], debugging: bool) -> None:
    program = sys.argv[0]
    implied = _resumed_experiment(arguments) if command == "train" else []
    for_hydra, prompt = overrides.as_typed(implied + arguments)

    @hydra.main(config_path=str(config_folder()), config_name=command, version_base="1.3")
    def job(config: DictConfig) -> None:
        sys.argv = [program, command, *arguments]  # Lightning starts further ranks with these
        module = importlib.import_module(f"torchnerv.cli.{command}")
        with _short_errors(debugging):  # before Hydra adds a line of its own
            module.run(overrides.resolve(config, prompt))

    sys.argv = [f"torchnerv {command}", *for_hydra]
    # From Python 3.14 on, that check refuses a help text of Hydra 1.3's, which is no string.
    with patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True):
        job()


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(torchnerv.__version__ if command == "--version" else _USAGE)
        return
    # Hydra reports errors itself, over many lines, unless this is "1". Further ranks inherit it.
    debugging = os.environ.get("HYDRA_FULL_ERROR") == "1"
    os.environ["HYDRA_FULL_ERROR"] = "1"
    with _short_errors(debugging):
        if command not in COMMANDS:
            raise UserError(f"{command!r} is not a command: choose from {', '.join(COMMANDS)}")
        _run(command, arguments, debugging)
