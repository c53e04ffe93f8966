"""Eighteen time loops through `scan`, beside the plain loop, JAX's scan and torch's own.

python benchmarks/loops.py [NAME ...] [--torch-scan] [--chart docs/loops.png]

Each runs forward and, if it has anything to train, backward. Without JAX, that column is empty.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from measure import Work, interleave, peak_bytes, print_table, processor, verdict
from torch._higher_order_ops.scan import scan as prototype
from torch.utils._pytree import tree_leaves, tree_map
from workloads import loops

import torchnerv

fused = partial(torchnerv.scan, backend="fused")

FIRST_CALL = """
import time, functools
from workloads import loops
case, start = loops.LOOPS[{!r}](), time.perf_counter()
import torchnerv
loops.run(functools.partial(torchnerv.scan, backend="fused"), case)
print(time.perf_counter() - start)
"""


def first_call(name: str) -> float:
    """Return the seconds of a first call in a new process with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        command, environment = (
            [sys.executable, "-c", FIRST_CALL.format(name)],
            {"TORCHNERV_CACHE": folder},
        )
        return float(
            subprocess.check_output(
                command, cwd=Path(__file__).parent, env=os.environ | environment
            )
        )


def torchs_scan(step, init, xs, length=None, reverse=False):
    """Call torch's prototype, which needs `xs`, and results that are dense and share no memory."""

    def own(tree):
        return tree_map(lambda x: x.clone(memory_format=torch.contiguous_format), tree)

    def wrapped(carry, x):
        carry, y = step(carry, None if xs is None else x)
        return own(carry), [] if y is None else own(y)

    frames = tree_leaves(init)[0].new_zeros(length, dtype=torch.float32) if xs is None else xs
    return prototype(wrapped, own(init), frames, reverse=reverse)


def compiled_by_torch(case: loops.Loop) -> Work | None:
    """Return a call of torch's compiled scan, if it runs and gives the plain loop's results."""
    torch.compiler.reset()
    work = partial(loops.run, torch.compile(torchs_scan, fullgraph=True), case)
    try:
        loops.assert_agrees(work(), case)
    except Exception:  # the prototype refuses steps in many ways
        return None
    return work


def chart(speeds: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = sorted(speeds, key=lambda name: speeds[name]["scan"] / speeds[name]["JAX"])
    axes = (figure := Figure((7, 6), layout="constrained")).subplots()
    for shift, key, label, colour in (
        (0.2, "scan", "torchnerv.scan", "#1f5fa8"),
        (-0.2, "JAX", "jax.lax.scan", "#b5b5b5"),
    ):
        own = [speeds[name][key] for name in names]
        bars = axes.barh(
            [k + shift for k in range(len(names))], own, 0.4, label=label, color=colour
        )
        axes.bar_label(bars, [f"{x:,.{int(x < 10)}f}" for x in own], padding=2, fontsize=7)
    axes.set(
        xscale="log",
        xlim=(0.5, None),
        ylim=(-0.6, len(names) - 0.4),
        xlabel="Speed over the plain PyTorch loop, on two cores",
    )
    axes.set_yticks(range(len(names)), [name.replace("_", " ") for name in names])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(loops.LOOPS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--torch-scan", action="store_true", help="which takes minutes to compile")
    parser.add_argument("--first-call", action="store_true", help="time it with an empty cache")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    rows, speeds, start = [], {}, time.perf_counter()
    for name in options.names:
        torch.manual_seed(0)
        case = loops.LOOPS[name]()
        work = {
            key: partial(loops.run, how, case)
            for key, how in (("scan", fused), ("loop", loops.plain_scan))
        }
        if find_spec("jax"):
            from peers.jax_loops import scanned

            work["JAX"] = scanned(name, case)
        if options.torch_scan and (torchs := compiled_by_torch(case)):
            work["torch"] = torchs
        times = interleave(work, options.rounds, settle=0.02)
        speeds[name] = speed = {key: times["loop"] / seconds for key, seconds in times.items()}
        ours, plain, target = (
            peak_bytes(work["scan"]),
            peak_bytes(work["loop"]),
            loops.TARGETS[name],
        )
        rows.append([name, f"{times['scan'] * 1e3:.1f}", f"{times['loop'] * 1e3:.0f}"])
        rows[-1] += [
            f"{speed[key]:.1f}x" if key in speed else "" for key in ("scan", "JAX", "torch")
        ]
        rows[-1] += [
            f"{target}x {verdict(speed['scan'] >= target)}",
            f"{ours / 1e6:.2f}",
            f"{plain / 1e6:.2f}",
        ]
        rows[-1].append(f"{first_call(name):.1f}" if options.first_call else "")
        print(f"{name}, after {time.perf_counter() - start:.0f} s", file=sys.stderr)
    header = [
        "loop",
        "ms",
        "loop ms",
        "speed",
        "JAX",
        "torch's scan",
        "target",
        "MB",
        "loop MB",
        "first call s",
    ]
    print_table(
        f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}", header, rows
    )
    if find_spec("jax"):
        mean = statistics.geometric_mean(own["scan"] / own["JAX"] for own in speeds.values())
        print(f"\nGeometric mean over JAX: {mean:.2f}x, target 2x {verdict(mean >= 2)}")
    if options.chart:
        chart(speeds, options.chart)


if __name__ == "__main__":
    main()
