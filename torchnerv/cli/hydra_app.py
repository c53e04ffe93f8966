"""Hydra's command line. No other module uses a private name of Hydra.

`hydra.main` cannot serve: it drops the results of a sweep, and from Python 3.14 on, argparse
refuses a help text in Hydra 1.3's parser, which is no string.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_automatic_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import ConfigCompositionException
from hydra.main import _get_rerun_conf
from hydra.types import RunMode
from omegaconf import DictConfig

from torchnerv.cli import keys
from torchnerv.cli.overrides import key_of, unknown_key
from torchnerv.errors import UserError

_TOPICS = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]


def make_parser(command: str) -> argparse.ArgumentParser:
    """Return a parser of the flags that every Hydra application has."""
    parser = argparse.ArgumentParser(f"torchnerv {command}", add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*", help="KEY=VALUE, with dots for the keys of a section")
    add("--help", "-h", action="store_true", help="List the command's keys")
    add("--hydra-help", action="store_true", help="List these flags and Hydra's own groups")
    add("--version", action="version", version=f"Hydra {hydra.__version__}")
    add("--run", "-r", action="store_true", help="Run once, which is the default")
    add("--multirun", "-m", action="store_true", help="Run once for each value of KEY=A,B")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="Print the job's, Hydra's or all keys")
    add("--resolve", action="store_true", help="With --cfg or --help, fill in interpolations")
    add("--package", "-p", help="With --cfg, print only this section")
    add("--info", "-i", nargs="?", const="all", choices=_TOPICS, help=f"Print {'|'.join(_TOPICS)}")
    add("--shell-completion", "-sc", action="store_true", help="Given install=bash, print a script")
    add("--config-dir", "-cd", help="Look for configs in this folder too")
    add("--config-path", "-cp", help="Look for configs in this folder instead")
    add("--config-name", "-cn", help="Start from this config instead of the command's")
    add("--experimental-rerun", help="Run the job whose config is pickled in this file")
    return parser


def _start(flags: argparse.Namespace, folder: Path) -> Hydra:
    hydra.version.setbase("1.3")
    places = create_automatic_config_search_path(__file__, None, flags.config_path or str(folder))
    if flags.config_dir is not None:
        if not (further := Path(flags.config_dir).absolute()).is_dir():
            raise UserError(f"--config-dir: there is no folder {further}")
        places.prepend("command-line", f"file://{further}", SearchPathQuery(provider="schema"))
    return Hydra.create_main_hydra2("torchnerv", places)


def _show(
    app: Hydra, name: str, parser: argparse.ArgumentParser, flags: argparse.Namespace
) -> bool:
    """Print what a flag asks for in the place of a run, and return whether one did."""
    if flags.help:
        app.app_help(name, parser, flags)
    elif flags.hydra_help:
        app.hydra_help(name, parser, flags)
    elif flags.cfg:
        app.show_cfg(name, flags.overrides, flags.cfg, flags.package, flags.resolve)
    elif flags.info:
        app.show_info(flags.info, name, flags.overrides)
    elif flags.shell_completion:
        app.shell_completion(name, flags.overrides)
    else:
        return False
    return True


def _compose_what_fits(app: Hydra, name: str, overrides: list[str]) -> DictConfig:
    """Compose the config without the overrides whose keys it lacks."""
    try:
        return app.compose_config(name, overrides, RunMode.MULTIRUN)
    except ConfigCompositionException as error:
        rest = [override for override in overrides if key_of(override) != unknown_key(error)]
        if rest == overrides:
            raise
        return _compose_what_fits(app, name, rest)


def launch(
    command: str, arguments: list[str], folder: Path, job: Callable[[DictConfig], Any]
) -> list[Any]:
    """Do what the arguments ask with the command's config, which lies in `folder`.

    Returns:
        What `job` returned for each trial of a sweep. Without a sweep, the list is empty.
    """
    parser = make_parser(command)
    flags = parser.parse_intermixed_args(arguments)
    if flags.resolve and not (flags.cfg or flags.help):
        raise UserError("--resolve needs --cfg or --help")
    if flags.run and (flags.multirun or flags.cfg or flags.info):
        raise UserError("--run goes with none of -m, --cfg and --info")
    if flags.experimental_rerun:
        job(_get_rerun_conf(flags.experimental_rerun, flags.overrides))
        return []
    name, overrides = flags.config_name or command, flags.overrides
    app = _start(flags, folder)
    try:
        if _show(app, name, parser, flags):
            return []
        if flags.multirun or app.get_mode(name, overrides) == RunMode.MULTIRUN:
            batches = app.multirun(name, job, [*overrides, "hydra.mode=MULTIRUN"])
            return [trial.return_value for batch in batches or () for trial in batch]
        app.run(name, job, overrides)
        return []
    except ConfigCompositionException as error:
        if (key := unknown_key(error)) is None:
            raise
        raise UserError(keys.no_such_key(key, _compose_what_fits(app, name, overrides))) from error
    finally:
        GlobalHydra.instance().clear()
