"""The file that a command is asked to write."""

from pathlib import Path

from torchnerv.cli.overrides import Config
from torchnerv.errors import UserError


def flag(config: Config, key: str) -> bool:
    if not isinstance(config[key], bool):
        raise UserError(f"{key} must be true or false, got {config[key]!r}")
    return config[key]


def output_file(config: Config, kinds: dict[str, str]) -> Path:
    """`kinds` says what each suffix is for."""
    output, overwrite = Path(str(config["output"])).expanduser(), flag(config, "overwrite")
    if output.suffix.lower() not in kinds:
        choice = " or ".join(f"{suffix} for {kind}" for suffix, kind in kinds.items())
        raise UserError(f"output must end in {choice}, got {output}")
    if output.exists() and not overwrite:
        raise UserError(f"{output} exists: choose another output, or set overwrite=true")
    return output
