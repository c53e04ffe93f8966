"""What `torchnerv.fuse` gains on sixteen unchanged models, and what it costs where it cannot gain.

python benchmarks/fuse.py [NAME ...] [--parts models scaling fixed plain]

Each model is checked in float64, and then runs forward and, if it has anything to train, backward.
"""

import argparse
import copy
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial

import torch
from measure import (
    cold_speed,
    interleave,
    peak_bytes,
    print_table,
    processor,
    seconds,
    surviving,
    verdict,
)
from torch import Tensor, nn
from workloads import steps, unfused, written

from torchnerv import fuse, scan
from torchnerv.errors import FusionWarning

FAILURES = list[Exception]()


def model_row(name: str, rounds: int) -> list[str]:
    build = written.MODELS[name]
    fused, original = written.pair(build, fuse)
    first, _ = seconds(fused), original()
    speed, target = cold_speed(fused, original, rounds), written.TARGETS[build]
    gap = written.error(build, change=fuse)
    assert gap < 1e-9, f"{name} differs from its original by {gap:.1e}"
    by_hand = ""
    if name in steps.PORTS:
        ported, _ = written.pair(build, forward=partial(steps.PORTS[name], scan))
        ported()
        by_hand = f"{cold_speed(ported, original, rounds):.1f}x"
    judged = f"{target}x {verdict(speed >= target)}"
    return [name, f"{speed:.1f}x", judged, by_hand, f"{first:.1f}", f"{gap:.0e}"]


def scaling_row(name: str, rounds: int) -> list[str]:
    build = written.MODELS[name]
    length = build.__defaults__[0]
    fused, original = written.pair(build, fuse)
    longer, _ = written.pair(build, fuse, steps=10 * length)
    fused(), original()
    # Each of these calls has a length that the model has not had yet.
    lengths = (build(steps=length + k)[1] for k in range(1, rounds + 1))
    calls = ([partial(own.func, own.args[0], x) for own in (fused, original)] for x in lengths)
    speed = statistics.median(cold_speed(*pair, rounds=1) for pair in calls)
    times = interleave({"once": fused, "longer": longer}, rounds)
    row = [name, str(length), f"{speed:.1f}x", *(f"{own * 1e3:.1f}" for own in times.values())]
    return [*row, *(f"{peak_bytes(call) / 1e6:.2f}" for call in (fused, original))]


def _rows(row: Callable[[str, int], list[str]], names: list[str], rounds: int) -> list[list[str]]:
    rows = []
    for name in names:
        with surviving(FAILURES):
            rows.append(row(name, rounds))
    return rows


def models(names: list[str], rounds: int) -> None:
    title = f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    header = ["model", "speed", "target", "ported by hand", "first call s", "error"]
    print_table(title, header, _rows(model_row, names, rounds))


def scaling(names: list[str], rounds: int) -> None:
    header = ["model", "steps", "speed at new lengths", "ms", "ms at ten times the steps"]
    header += "MB", "original's MB"
    fusable = [name for name in names if name in steps.PORTS]
    print_table("Length and memory", header, _rows(scaling_row, fusable, rounds))


def unrolled(cell: Callable, state: Tensor, xs: Tensor) -> Tensor:
    states = []
    for x in xs:
        state = cell(x, state)
        states.append(state)
    return torch.stack(states)


def scanned(cell: Callable, state: Tensor, xs: Tensor) -> Tensor:
    return scan(lambda h, x: (h := cell(x, h), h), state, xs, backend="fused")[1]


def leaky(x: Tensor, state: Tensor) -> Tensor:
    return 0.9 * state + x


def fixed(_: list[str], rounds: int) -> None:
    """Time `fuse` itself, and calls whose kernels take next to no time."""
    tower = unfused.transformer(blocks=125)[0]
    count, taken = len([*tower.modules()]), seconds(partial(fuse, tower))
    rows = [[f"fuse on {count:,} modules", f"{taken * 1e6:.0f}", f"1000000 {verdict(taken < 1)}"]]
    for name, cell in {"leaky integrator": leaky, "nn.GRUCell": nn.GRUCell(8, 8)}.items():
        arguments = cell, torch.zeros(4, 8), torch.randn(32, 4, 8)
        ways = {"fuse": fuse(unrolled, backend="fused"), "scan": scanned}
        work = {way: partial(function, *arguments) for way, function in ways.items()}
        with torch.no_grad():
            torch.testing.assert_close(*(call() for call in work.values()))
            own, by_hand = interleave(work, rounds).values()
        added = (own - by_hand) * 1e6
        rows.append(
            [f"a call beyond scan's: {name}", f"{added:.0f}", f"200 {verdict(added <= 200)}"]
        )
    print_table("Fixed costs", ["work", "us", "target"], rows)


def plain(_: list[str], rounds: int) -> None:
    """Time the forward pass, in which any cost of Python's shows most."""
    rows = []
    for builders, limit in (unfused.WITHOUT_LOOPS, 1.03), (unfused.PLAIN_LOOPS, 1.1):
        for name, build in builders.items():
            model, arguments = build()
            ways = {"fused": fuse(copy.deepcopy(model)), "original": model}
            work = {way: partial(function, *arguments) for way, function in ways.items()}
            own, original = interleave(work, 3 * rounds).values()
            rows.append([name, f"{original * 1e6:.0f}", f"{own / original:.2f}"])
            rows[-1].append(f"{limit} {verdict(own / original <= limit)}")
    print_table("Code that stays plain", ["code", "original's us", "time", "target"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (models, scaling, fixed, plain)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(written.MODELS))
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cached", action="store_true", help="keep the kernels of earlier runs")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FusionWarning)
    with tempfile.TemporaryDirectory() as folder:
        if not options.cached:  # so that a first call compiles
            os.environ["TORCHNERV_CACHE"] = folder
        for part in options.parts:
            parts[part](options.names, options.rounds)
    sys.exit(bool(FAILURES))


if __name__ == "__main__":
    main()
