"""Between what the user typed and Hydra: literal values, plain configs and short errors."""

import os
import re
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, MissingMandatoryValue

from torchnerv.errors import UserError

Config = dict[str, Any]

DATA_PATHS = ("path", "labels", "val_path", "val_labels", "utt2spk", "classes", "target")
_LISTS_OF_PATHS = {f"data.{key}" for key in DATA_PATHS}
_PATHS = {"checkpoint", "init_from", "output", "output_dir", "data.pattern", *_LISTS_OF_PATHS}
_GROUPS_THAT_CAN_GO = {"scheduler", "callbacks", "logger"}


def quoted(key: str, text: str) -> str:
    return f"{key}={QuotedString(text, Quote.single).with_quotes()}"


def as_typed(arguments: list[str]) -> tuple[list[str], str | None]:
    """Return the arguments with paths quoted for Hydra, and the prompt, which it never sees."""
    keys = [argument for argument in arguments if argument not in ("-m", "--multirun")]
    # Without -m, Hydra would pass over a launcher and train right here.
    swept = keys != arguments or any(key.startswith("hydra/launcher=") for key in keys)
    result, prompt = ["-m"] if swept else [], None
    for argument in keys:
        key, equals, value = argument.partition("=")
        listed = (
            key in _LISTS_OF_PATHS and re.fullmatch(r"\[.*\]", value) and not os.path.lexists(value)
        )
        meant_for_hydra = (
            listed or value == "null" or value.startswith(("'", '"')) or (swept and "," in value)
        )
        if key in _GROUPS_THAT_CAN_GO and value in ("null", "false"):
            argument = f"~{key}"
        elif key.lstrip("+") == "prompt" and equals:
            prompt, argument = value, "prompt=''"
        elif key in _PATHS and equals and not value:
            raise UserError(f"{key}= needs a value")
        elif key in _PATHS and equals and not meant_for_hydra:
            argument = quoted(key, value)
        result.append(argument)
    return result, prompt


def resolve(config: DictConfig, prompt: str | None) -> Config:
    """Return the config as plain values, with no interpolation left."""
    plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    seed = plain.get("seed")
    if seed is not None and (type(seed) is not int or not 0 <= seed < 2**63):
        raise UserError(f"seed must be a whole number from 0 up, got {seed!r}")
    return plain if prompt is None else plain | {"prompt": prompt}


def sweeping() -> bool:
    """Whether the running job is a trial of a sweep, as every job under a launcher is."""
    return HydraConfig.get().mode == RunMode.MULTIRUN


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def typed_overrides() -> list[str]:
    """Return the running job's overrides as they were typed. Outside a job there are none."""
    if not HydraConfig.initialized():
        return []
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides.task)
    return overrides


def typed_keys() -> list[str]:
    """Return the keys that the command line set, added or removed."""
    return [key_of(override) for override in typed_overrides()]


def unknown_key(error: Exception) -> str | None:
    """Return the key, if the error is Hydra's for an override of one that the config lacks."""
    match = re.match(r"Could not override '(.*?)'", str(error))
    return match[1] if match else None


def in_one_line(error: Exception) -> str:
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key}=... is required"
    if isinstance(error, InterpolationKeyError):
        return f"{error.full_key}: {first}. For a plain ${{ write \\${{"
    if isinstance(error, MissingConfigException) and "submitit" in first:
        return "this needs hydra-submitit-launcher: pip install 'torchnerv[slurm]'"
    if isinstance(error, MissingConfigException) and error.options:
        return f"{first}: choose from {', '.join(error.options)}"
    if isinstance(error, OverrideParseException):
        key, equals, value = error.override.partition("=")
        if not equals:
            return f"cannot read {key!r}: write KEY=VALUE, and quote a value that has spaces"
        return f'cannot read {error.override!r}. For plain text, write "{quoted(key, value)}"'
    if unknown := unknown_key(error):
        return f"there is no key {unknown}: --help lists the keys"
    if first.startswith("Ambiguous value"):
        return f"{first}. To sweep add -m, and for plain text quote it twice: \"key='a,b'\""
    return " ".join([first, *map(str.strip, rest)]) if isinstance(error, UserError) else first


def typed_data(config: Config) -> Config:
    """Return the keys of `data` that were set. The others are null, for the checkpoint's value."""
    return {key: value for key, value in config["data"].items() if value is not None}
