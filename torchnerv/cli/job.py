"""What Hydra calls: a command with one config, alone or as a trial of a sweep."""

import contextvars
import importlib
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from torchnerv.cli import keys, overrides
from torchnerv.cli.launch import environment, submitted
from torchnerv.cli.launch.sweep import SweepError, Trial
from torchnerv.cli.messages import explain, note, short_errors


@dataclass
class Job:
    """Runs a command. A launcher may pickle it, and call it on another machine.

    Args:
        command: The name of its module in `torchnerv.cli.commands`.
        config_file: Its own config.
        argv: The command line as it was typed.
        prompt: The text that was kept from Hydra's parser.
        debugging: Whether every error shows its traceback.
    """

    command: str
    config_file: Path
    argv: list[str]
    prompt: str | None
    debugging: bool
    _warned: set[str] = field(default_factory=set)

    def warn_once(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self._warned and environment.is_first_rank():
                note(warning)
            self._warned.add(warning)

    def _run(self, config: DictConfig) -> Any:
        sys.argv = list(self.argv)  # Lightning starts further ranks with these
        module = importlib.import_module(f"torchnerv.cli.commands.{self.command}")
        # What a command sets in its context, such as the run's seed, ends with it.
        return contextvars.copy_context().run(module.run, overrides.resolve(config, self.prompt))

    def _trial(self, config: DictConfig, warnings: list[str]) -> Trial:
        number, typed = HydraConfig.get().job.num, overrides.typed_overrides()
        trial = Trial(number, typed, warnings=warnings, log=submitted.own_log())
        try:
            trial.metrics = self._run(config) or {}
        except Exception as error:
            # Ranks that share a process group could go on to different trials.
            shared = environment.world_size() > 1
            if not trial.log and (shared or isinstance(error, SweepError | BrokenPipeError)):
                raise
            line = explain(error)
            if line is None or self.debugging:
                traceback.print_exc()
            trial.error = line or f"{type(error).__name__}: {overrides.in_one_line(error)}"
            note(f"error: {trial.error}" if trial.log else f"Trial {trial.number}: {trial.error}")
        return trial

    def __call__(self, config: DictConfig) -> Trial | None:
        with short_errors(self.debugging):  # before Hydra adds a line of its own
            self.warn_once(warnings := keys.unread(config, self.config_file))
            if overrides.sweeping():
                return self._trial(config, warnings)
            self._run(config)
        return None
