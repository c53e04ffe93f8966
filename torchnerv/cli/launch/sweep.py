"""The trials of a sweep, and the table at its end."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from torchnerv.errors import UserError


class SweepError(UserError):
    """A mistake in the sweep as a whole. It ends the sweep, which a failed trial does not."""


@dataclass
class Trial:
    """What became of one combination of a sweep's values. Only a submitted job has a `log`."""

    number: int
    overrides: list[str]
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    log: Path | None = None

    @property
    def failure(self) -> str:
        return f"{self.error} (log: {self.log})" if self.log else str(self.error)


def table(trials: list[Trial]) -> str:
    """Return a row for each trial, with the overrides that set it apart and how it ended."""
    shared = set.intersection(*(set(trial.overrides) for trial in trials))
    names = list(dict.fromkeys(name for trial in trials for name in trial.metrics))
    rows, failures = [["trial", "overrides", *names]], [""]
    for trial in trials:
        own = [override for override in trial.overrides if override not in shared]
        figures = [f"{trial.metrics[name]:.4f}" if name in trial.metrics else "" for name in names]
        rows.append([str(trial.number), " ".join(own or trial.overrides), *figures])
        failures.append(f"failed: {trial.failure}" if trial.error else "")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row, failure in zip(rows, failures, strict=True):
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join([*cells[:2], failure] if failure else cells).rstrip())
    return "\n".join(lines)


def report(trials: list[Trial], stream: TextIO) -> None:
    """Print the table, and raise a `UserError` if a trial has failed."""
    failed = [trial for trial in trials if trial.error]
    if failed and len(trials) == 1:
        raise UserError(failed[0].failure)
    print(f"\n{table(trials)}", file=stream, flush=True)
    if failed:
        raise UserError(
            f"{len(failed)} of {len(trials)} trials failed. Trial {failed[0].number}: "
            f"{failed[0].failure}"
        )
