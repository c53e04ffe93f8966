"""The file that a command is asked to write."""

import glob
import os
from pathlib import Path
from typing import Any

from torchnerv.cli.overrides import Config
from torchnerv.errors import UserError


def flag(config: Config, key: str) -> bool:
    if not isinstance(config[key], bool):
        raise UserError(f"{key} must be true or false, got {config[key]!r}")
    return config[key]


def output_file(config: Config, kinds: dict[str, str]) -> Path:
    """Return the checked `output`. `kinds` says what each of its possible suffixes is for."""
    output, overwrite = Path(str(config["output"])).expanduser(), flag(config, "overwrite")
    if output.suffix.lower() not in kinds:
        choice = " or ".join(f"{suffix} for {kind}" for suffix, kind in kinds.items())
        raise UserError(f"output must end in {choice}, got {output}")
    if output.is_dir():
        raise UserError(f"{output} is a folder: choose another output")
    if output.exists() and not overwrite:
        raise UserError(f"{output} exists: choose another output, or set overwrite=true")
    return output


def require_apart(output: Path, data: Any) -> None:
    """Refuse to replace a file that a data section names, by its path or by a pattern."""
    if isinstance(data, dict | list):
        for value in data.values() if isinstance(data, dict) else data:
            require_apart(output, value)
    elif isinstance(data, str) and output.exists():
        name = os.path.expanduser(data)  # noqa: PTH111, since any text may be here
        files = filter(os.path.exists, [name, *glob.glob(name)])  # noqa: PTH207
        if any(map(output.samefile, files)):
            raise UserError(f"{output} is part of the data: choose another output")
