"""Published models before and after `fuse`: their results, and the time of a training step.

Their code is untouched, and their weights are random. A model whose package is missing is skipped.

pip install --no-deps -r benchmarks/published_loops.txt
python benchmarks/published_loops.py [NAME ...] [--report] [--chart docs/fuse.png]
"""

import argparse
import os
import random
import re
import sys
import tempfile
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
import torch
from measure import Work, interleave, print_table, processor, surviving
from torch import Tensor, nn
from workloads.published import WORKLOADS, Case

import torchnerv

TOLERANCE = 1e-9
LONG_LOOP = 16


def seed() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def made(name: str, fused: bool) -> Case:
    """Make a workload's case, with the same weights and data each time."""
    seed()
    case = WORKLOADS[name].make()
    if fused:
        torchnerv.fuse(case.model)
    return case


def results(case: Case) -> list[Tensor]:
    """The output without dropout, and the gradient of each parameter."""
    for module in case.model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    seed()
    output = case.run(case.model)
    leaves = [leaf for leaf in case.model.parameters() if leaf.requires_grad]
    return [output, *torch.autograd.grad(case.loss(output), leaves, materialize_grads=True)]


def check(name: str) -> None:
    """Compare the fused model with the original in float64."""
    torch.set_default_dtype(torch.float64)
    try:
        ours, theirs = results(made(name, fused=True)), results(made(name, fused=False))
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(ours, theirs, rtol=TOLERANCE, atol=TOLERANCE)


def training_step(case: Case) -> Work:
    # At this rate the weights hardly move, so that every step does the same work.
    optimizer = torch.optim.Adam(case.model.parameters(), lr=1e-6)

    def step() -> None:
        optimizer.zero_grad()
        case.loss(case.run(case.model)).backward()
        optimizer.step()

    return step


def timed(name: str, rounds: int) -> tuple[dict[str, float], str]:
    """The seconds of a step before and after `fuse` and of the first step, and the report."""
    cases = {"before": made(name, fused=False), "after": made(name, fused=True)}
    steps = {key: training_step(case) for key, case in cases.items()}
    start = time.perf_counter()
    steps["after"]()
    first = time.perf_counter() - start
    times = interleave(steps, rounds) | {"first": first}
    return times, torchnerv.fusion_report(cases["after"].model)


def loops_fused(report: str) -> str:
    """Count the loops that are long enough to be over time, and no part of a fused step."""
    found = re.findall(r"^(fused|plain) .*?: (?:up to )?([\d,]+) steps, (?!within)", report, re.M)
    verdicts = [verdict for verdict, steps in found if int(steps.replace(",", "")) >= LONG_LOOP]
    return f"{verdicts.count('fused')} of {len(verdicts)}"


def draw(speeds: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    names = sorted(speeds, key=speeds.__getitem__)
    axes = (figure := Figure((7, 0.8 + 0.28 * len(names)), layout="constrained")).subplots()
    bars = axes.barh(range(len(names)), [speeds[name] for name in names], 0.7, color="#1f5fa8")
    axes.bar_label(bars, [f"{speeds[name]:.1f}" for name in names], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlim=(0.8, 1.3 * max(speeds.values())),
        ylim=(-0.6, len(names) - 0.4),
        xlabel="Speed of a training step with fuse, over the original",
    )
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    workloads = [WORKLOADS[name] for name in names]
    labels = [f"{each.model.partition(',')[0]} ({each.package})" for each in workloads]
    axes.set_yticks(range(len(names)), labels)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--report", action="store_true", help="print each fusion_report")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")

    rows, speeds, failures = [], {}, []
    for name in options.names or WORKLOADS:
        field, package, model, _ = WORKLOADS[name]
        try:
            release = f"{package} {version(package)}"
        except PackageNotFoundError:
            print(f"Skipped {name}: {package} is not installed.", file=sys.stderr)
            continue
        with surviving(failures):
            times, report = timed(name, options.rounds)
            if options.report:
                print(f"\n{name}\n{report}", flush=True)
            check(name)
            speeds[name] = times["before"] / times["after"]
            row = [field, release, model, loops_fused(report)]
            row += [f"{1e3 * times[key]:,.1f}" for key in ("before", "after")]
            rows.append([*row, f"{speeds[name]:.1f}x", f"{times['first']:.1f}"])
    header = [
        "field",
        "package",
        "model",
        "time loops fused",
        "before, ms",
        "after, ms",
        "speed-up",
    ]
    title = f"{processor()}, {torch.get_num_threads()} threads, float32, torch {torch.__version__}"
    print_table(title, [*header, "first step, s"], rows)
    if options.chart and speeds:
        draw(speeds, options.chart)
    sys.exit(bool(failures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # so that each first step compiles its kernels
        os.environ.setdefault("TORCHNERV_CACHE", cache)
        main()
