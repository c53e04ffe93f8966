"""Finds the config keys that are probably mistyped, and the ones that were meant."""

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

_Path = tuple[str, ...]

# The start of an interpolation: a resolver if it has one, the dots of a relative key, and a name.
_REFERENCE = re.compile(r"""(?<!\\)\$\{\s*(?:([\w.]+):\s*['"]?)?(\.*)\[?([\w-]+)""")
_TAKE_NO_KEY = ("oc.env", "now", "hydra")
_TYPO = 0.85  # the likeness from which a name is taken for another one, mistyped


def _entries(node: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """Yield the path and the value of every entry, at any depth and with nothing interpolated."""
    if isinstance(node, DictConfig):
        node = OmegaConf.to_container(node)
    if isinstance(node, dict | list):
        for name, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield (*path, str(name)), value
            yield from _entries(value, (*path, str(name)))


def _likeness(first: str, second: str) -> float:
    return SequenceMatcher(None, first.lower(), second.lower()).ratio()


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _nearest(key: str, known: Iterable[str]) -> str:
    """Return the known key that is most like this one, or like its name in another section."""

    def score(other: str) -> float:
        leaves = _likeness(_leaf(key), _leaf(other))
        return _likeness(key, other) + leaves + (leaves == 1)

    return max(sorted(known), key=score)


def no_such_key(key: str, config: DictConfig) -> str:
    """Return the error for an override of a key that `config`, with its `hydra` section, lacks."""
    entries = {".".join(path): value for path, value in _entries(config)}
    known = {*entries, *config.hydra.runtime.choices}
    if not key.startswith("hydra"):
        known = {other for other in known if not other.startswith("hydra")}
    nearest, section = _nearest(key, known), key.rpartition(".")[0]
    line = f"there is no key {key}: the nearest is {nearest}, and --help lists all"
    # Nothing would read a key that is added at the top, or to a mistyped section.
    if isinstance(entries.get(section), dict) and _likeness(_leaf(key), _leaf(nearest)) < _TYPO:
        return f"{line}. +{key}=... adds one"
    return line


def _interpolated(entries: Iterable[tuple[_Path, Any]]) -> Iterator[str]:
    """Yield the top-level keys that a value outside their own section refers to."""
    for path, value in entries:
        for resolver, dots, name in _REFERENCE.findall(value) if isinstance(value, str) else ():
            from_the_top = len(dots) in (0, len(path))
            if from_the_top and resolver not in _TAKE_NO_KEY and name != path[0]:
                yield name


def _declared(file: Path) -> set[str]:
    """Return the top-level keys and the groups of a command's own config, all of which it reads."""
    top = yaml.safe_load(file.read_text("utf-8"))
    groups = {name for entry in top["defaults"] if isinstance(entry, dict) for name in entry}
    return (top.keys() | groups) - {"defaults", "hydra"}


def unread(config: DictConfig, file: Path) -> list[str]:
    """Return a warning for each top-level key that neither the command nor an interpolation reads.

    Args:
        config: The running job's.
        file: The command's own config.
    """
    known, hydra = _declared(file), _entries(HydraConfig.get(), ("hydra",))
    settings = [entry for entry in hydra if entry[0][1] != "overrides"]
    # `merge_with_stored` writes `origin` into a run's config.
    used = {"origin", *known, *_interpolated([*_entries(config), *settings])}
    return [
        f"warning: nothing reads the key {key}, so it has no effect. The nearest known key is "
        f"{_nearest(key, known)}"
        for key in map(str, config)
        if key not in used
    ]
