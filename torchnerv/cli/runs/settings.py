"""A training run's configuration, from what was typed and what a checkpoint holds."""

import glob
import os
import secrets
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from torchnerv.cli.launch import requeue
from torchnerv.cli.overrides import DATA_PATHS, Config, sweeping, typed_keys
from torchnerv.cli.runs import folder as run_folder
from torchnerv.cli.runs import resume, same_command
from torchnerv.data.readers.files import SPECIFIER
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint

_OPTIONAL = ("scheduler", "callbacks", "logger")

# Typing the first key of a pair alone sets the second, which would otherwise get in its way.
_IMPLIED = (
    ("max_epochs", "max_steps", -1),
    ("max_steps", "max_epochs", -1),
    ("check_val_every_n_epoch", "val_check_interval", 1.0),
)


def absolute(paths: Any) -> Any:
    """Make a path, a glob or a list of them absolute. `ark:`, `scp:` and commands are kept."""
    if isinstance(paths, list):
        return [absolute(path) for path in paths]
    if (text := str(paths)).rstrip().endswith("|"):
        return text
    name = match[2] if (match := SPECIFIER.fullmatch(text)) else text
    path = Path(name).expanduser()
    pattern = not path.exists() and glob.escape(name) != name
    folder = glob.escape(str(Path.cwd())) if pattern else Path.cwd()
    return text.removesuffix(name) + os.path.normpath(Path(folder, path))


def choose_folder(config: Config) -> str:
    """Return the run folder. Unless one was typed, it is a new one, or a requeued job's own."""
    if sweeping():
        return HydraConfig.get().runtime.output_dir
    if not isinstance(config["output_dir"], str):
        raise UserError(f"output_dir must be a path, got {config['output_dir']!r}")
    if "output_dir" in typed_keys():
        return str(Path(config["output_dir"]).expanduser())
    # Runs that begin in the same second must differ.
    folder = Path(f"{config['output_dir']}_{secrets.token_hex(2)}").expanduser()
    return str(requeue.folder_of_job(folder, drawn_seed=config["seed"] is None))


def merge_with_stored(
    config: Config, output_dir: str | None = None
) -> tuple[Config, Checkpoint | None, bool]:
    """Merge what was typed with what the run folder, `checkpoint` or `init_from` holds.

    Args:
        output_dir: The run folder, if it has been chosen already.

    Returns:
        The configuration, the checkpoint that the run starts from, and whether the command has
        been given before, so that this checkpoint is its own.
    """
    if config["checkpoint"] and config["init_from"]:
        raise UserError(
            "give checkpoint= to go on with a run, or init_from= for its weights, not both"
        )
    if type(length := config["sample_length"]) is not int or length < 0:
        raise UserError(f"sample_length must be a whole number of characters, got {length!r}")
    config = config | {name: None for name in _OPTIONAL if name not in config}
    if ((config["callbacks"] or {}).get("checkpoints") or {}).get("folder"):
        raise UserError("a run keeps its checkpoints in its own folder: set output_dir instead")
    source, typed = config["checkpoint"] or config["init_from"], typed_keys()
    start = Checkpoint.read(source) if source else None
    if start and config["checkpoint"]:
        if start.is_export:
            raise UserError(f"{start.path} is an export, which cannot go on: give its run folder")
        config = resume.resumed_config(config, typed, start)
    for key, other, value in _IMPLIED:
        given = f"trainer.{key}" in typed and config["trainer"].get(key) not in (None, -1)
        if given and f"trainer.{other}" not in typed:
            config["trainer"][other] = value
    for key in DATA_PATHS:  # so that the checkpoint finds them from any folder
        if (paths := (config.get("data") or {}).get(key)) and (
            key != "classes" or isinstance(paths, str)
        ):
            config["data"][key] = absolute(paths)
    config["output_dir"] = output_dir or choose_folder(config)
    if config["logger"] and "save_dir" in config["logger"]:
        config["logger"]["save_dir"] = config["logger"]["save_dir"] or config["output_dir"]
    folder, own = Path(config["output_dir"]), None
    if start and config["checkpoint"] and run_folder.ends_with(folder, start):
        config["origin"] = start.section("origin", trust=False)
        own = start if same_command.resumed_alike(config, start) else None
    else:
        config["origin"] = start and str(start.path.resolve())
        if own := same_command.own_checkpoint(config, folder):
            config |= {"checkpoint": str(own.path), "init_from": None}
            config["seed"] = own.section("seed", trust=False)
    if config["seed"] is None:
        config["seed"] = secrets.randbits(32)
    return config, own or start, own is not None
