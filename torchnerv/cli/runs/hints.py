"""Commands to show to the user, which run in a shell just as they are printed."""

import os
import re
import shlex
import sys
from importlib.machinery import PathFinder
from itertools import count
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from torchnerv.cli.overrides import Config, sweeping
from torchnerv.cli.runs import resume
from torchnerv.errors import UserError
from torchnerv.models import GoNet
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.specs import RECIPES, classes_of, require_known, without_pipes
from torchnerv.utils.trees import leaves

_SECTIONS = ("model", "data", "task", "loss")  # what the commands that use a model may build
_READING_DATA = ("evaluate", "predict")


def path_argument(key: str, path: Path) -> str:
    """Return `key=path` as one word of a shell's, which our commands read as just that path."""
    text = str(path)
    if text in ("null", "???") or text.startswith(("'", '"', "~")):
        text = str(path.absolute())
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # or it would be interpolated
    return f"{key}={shlex.quote(text)}"


def unused_output(name: str, run_folder: Path) -> Path:
    """Return a path that is still free: `name`, or else `name-2`, `name-3` and so on.

    It is in the working directory, except for a trial of a sweep, which shares that with others.
    """
    path = run_folder / name if HydraConfig.initialized() and sweeping() else Path(name)
    numbered = (path.with_stem(f"{path.stem}-{n}") if n > 1 else path for n in count(1))
    return next(candidate for candidate in numbered if not os.path.lexists(candidate))


def is_go_net(spec: Any) -> bool:
    """Whether a model section names what `torchnerv play` takes. This imports what it names."""
    return GoNet in classes_of(spec)


def _needs_trust(checkpoint: Checkpoint) -> bool:
    try:
        for name in _SECTIONS:
            checkpoint.section(name, trust=False)
    except UserError:
        return True
    return False


def _has_pipes(sections: Any) -> bool:
    return sections != without_pipes(sections)


def _python_path(sections: list[Any]) -> list[str]:
    """Return the assignment to `PYTHONPATH` that finds the user's modules, if they need one."""
    folders = os.environ["PYTHONPATH"].split(os.pathsep) if "PYTHONPATH" in os.environ else []
    if getattr(sys.modules["__main__"], "__package__", None) == "torchnerv":
        folders.insert(0, ".")  # `python -m` looks there, and the command `torchnerv` does not
    names = {re.split("[.:]", text)[0] for text in leaves(str, sections)} & sys.modules.keys()
    if any(PathFinder.find_spec(name, folders) for name in names - {"torch", "torchnerv"}):
        return [f"PYTHONPATH={shlex.quote(os.pathsep.join(folders))}"]
    return []


def command_for(command: str, source: Path, output: Path | None = None, trust: bool = True) -> str:
    """Return the command line that applies one of our commands to a checkpoint.

    Args:
        command: Its name, such as `"export"`.
        source: The checkpoint, or its run folder.
        output: The file for the command to write, if it writes one.
        trust: Whether the user has written the checkpoint, or said to trust it. Only then does the
            command allow what that needs: the user's own classes, or pipes.

    Returns:
        One line for a POSIX shell.

    Example:
        `command_for("sample", Path("my run"))` is `torchnerv sample checkpoint='my run'`.
    """
    checkpoint = Checkpoint.read(source.absolute())
    words = ["torchnerv", command, path_argument("checkpoint", source)]
    words += [path_argument("output", output)] if output else []
    sections = {name: checkpoint.section(name, trust=True) for name in _SECTIONS}
    if trust is True and _needs_trust(checkpoint):
        words = [*_python_path([*sections.values()]), *words, "trust_checkpoint=true"]
    elif trust is True and command in _READING_DATA and _has_pipes(sections["data"]):
        words.append("data.allow_pipes=true")
    return " ".join(words)


def command_to_go_on(config: Config) -> str:
    """Return the command line that resumes a run of the user's own in its folder."""
    folder = Path(config["output_dir"])
    words = [
        "torchnerv train",
        *(path_argument(key, folder) for key in ("checkpoint", "output_dir")),
    ]
    sections = [config[name] for name in (*resume.SECTIONS, "trainer")]
    try:
        require_known(sections, RECIPES)
    except UserError:
        return " ".join([*_python_path(sections), *words, "trust_checkpoint=true"])
    if _has_pipes(sections):
        words.append("data.allow_pipes=true")
    return " ".join(words)
