"""Picks the subcommand, hands the other arguments to Hydra, and reports mistakes in one line."""

import os
import sys
from pathlib import Path

import torchnerv
from torchnerv.cli import hydra_app, overrides
from torchnerv.cli.job import Job
from torchnerv.cli.launch import environment, submitted, sweep
from torchnerv.cli.messages import short_errors
from torchnerv.errors import UserError

COMMANDS = {
    "train": "Train a model and write a run folder",
    "evaluate": "Print a checkpoint's metrics",
    "sample": "Write text with a character model",
    "predict": "Write labels for speech, images or your own data, or posteriors for a decoder",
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


def config_folder() -> Path:
    """`conf` lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(torchnerv.__file__).parent
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def _resumed_experiment(arguments: list[str]) -> list[str]:
    """Return the override that selects a resumed checkpoint's experiment, if none was typed.

    Hydra knows only the keys of the experiment that it composes.
    """
    typed = dict(argument.partition("=")[::2] for argument in arguments)
    if "experiment" in typed or not typed.get("checkpoint"):
        return []
    from torchnerv.serialization.checkpoint import Checkpoint

    try:
        name = Checkpoint.read(typed["checkpoint"].strip("'\"")).section("name", trust=False)
    except UserError:
        return []  # it is reported once Hydra has parsed the value
    known = [path.stem for path in config_folder().glob("experiment/*.yaml")]
    return [f"experiment={name}"] if name in known else []


def _run(command: str, arguments: list[str], debugging: bool) -> None:
    implied = _resumed_experiment(arguments) if command == "train" else []
    for_hydra, prompt = overrides.as_typed(implied + arguments)
    folder = config_folder()
    job = Job(command, folder / f"{command}.yaml", list(sys.argv), prompt, debugging)
    sys.argv = [f"torchnerv {command}", *for_hydra]  # the name in Hydra's completion scripts
    trials = submitted.trials_of(lambda: hydra_app.launch(command, for_hydra, folder, job))
    for trial in trials:
        job.warn_once(trial.warnings)  # a submitted job has only told its log
    if trials and environment.is_first_rank():
        # The other commands keep standard output for their own results.
        sweep.report(trials, sys.stdout if command == "train" else sys.stderr)


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(torchnerv.__version__ if command == "--version" else _USAGE)
        return
    debugging = os.environ.get("HYDRA_FULL_ERROR") == "1"
    with short_errors(debugging):
        if command not in COMMANDS:
            raise UserError(f"{command!r} is not a command: choose from {', '.join(COMMANDS)}")
        _run(command, arguments, debugging)
