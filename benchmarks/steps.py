"""Six models whose steps hold more than a recurrence, through `scan` and as they were written.

python benchmarks/steps.py [NAME ...] [--backend fused]

Each is checked in float64, and then runs forward and, if it has anything to train, backward.
"""

import argparse
import sys
from functools import partial

import torch
from measure import interleave, peak_bytes, print_table, processor, surviving, verdict
from workloads import steps, written

import torchnerv

NAMES = ["spiking_eye", "nowcaster", "speaker", "forecaster", "writer", "beam"]


def measured(name: str, backend: str, rounds: int) -> list[str]:
    """Return a model's row of the table."""
    build = written.MODELS[name]
    port = partial(steps.PORTS[name], partial(torchnerv.scan, backend=backend))
    target, gap = written.TARGETS[build], written.error(build, forward=port)
    assert gap < 1e-9, f"{name} differs from its original by {gap:.1e}"
    work = dict(zip(("scan", "loop"), written.pair(build, forward=port), strict=True))
    times = interleave(work, rounds)
    speed = times["loop"] / times["scan"]
    return [
        name,
        *(f"{seconds * 1e3:.1f}" for seconds in times.values()),
        f"{speed:.1f}x",
        f"{target}x {verdict(speed >= target)}",
        *(f"{peak_bytes(call) / 1e6:.2f}" for call in work.values()),
        f"{gap:.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    rows, failures = [], list[Exception]()
    for name in options.names:
        with surviving(failures):
            rows.append(measured(name, options.backend, options.rounds))
    print_table(
        f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}",
        ["model", "ms", "loop ms", "speed", "target", "MB", "loop MB", "error"],
        rows,
    )
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
