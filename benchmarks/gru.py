"""The CPU GRU beside its peers, with the targets that it should meet. Needs the `bench` extra.

python benchmarks/gru.py [SECTION ...] [--chart docs/gru_cpu.png]
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from layers import startup, streaming
from measure import contenders, interleave, peak_bytes, print_table, processor, verdict
from peers import gru as gru_peers
from peers import matrix_peak

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.nn import GRU


class Shape(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


SPEED_TARGETS = {
    Shape(50, 50, 101, 512): 2.5,
    Shape(100, 32, 256, 256): 2.5,
    Shape(128, 64, 128, 128): 3,
    Shape(256, 16, 64, 64): 14,
    Shape(1000, 1, 64, 256): 8,
    (WITH_RESETS := Shape(128, 128, 64, 256)): 3,
}

BOUND_BY_PRODUCTS = [*SPEED_TARGETS][:3]  # which should reach 80% of the matrix peak

Ratios = dict[Shape, float]


class Case:
    """Both modules with the same weights, and data for them."""

    def __init__(self, shape: Shape) -> None:
        steps, batch, inputs, hidden = shape
        self.stock, self.ours = torch.nn.GRU(inputs, hidden), GRU(inputs, hidden)
        self.ours.load_state_dict(self.stock.state_dict())
        self.x, self.d_output = torch.randn(steps, batch, inputs), torch.randn(steps, batch, hidden)
        self.resets = torch.rand(steps, batch) < 0.03

    def step(self, module: torch.nn.Module, **options: Any) -> Callable[[], None]:
        return gru_peers.training_step(
            lambda x: module(x, **options)[0], module, self.x, self.d_output
        )

    def peers_with_resets(self) -> dict[str, Callable[[], None]]:
        peers = {"step loop": gru_peers.step_loop(self.stock, self.resets)}
        for backend in ("pad", "scan"):
            peers[f"TorchRL {backend}"] = gru_peers.torchrl(self.stock, self.resets, backend)
        expected = self.ours(self.x, resets=self.resets)[0]
        for model, _ in peers.values():
            torch.testing.assert_close(model(self.x), expected)
        return {
            name: gru_peers.training_step(*peer, self.x, self.d_output)
            for name, peer in peers.items()
        }


def training(rounds: int) -> Ratios:
    products, rows, ratios = matrix_peak.candidates(), [], {}
    for shape, wanted in SPEED_TARGETS.items():
        case = Case(shape)
        if shape == WITH_RESETS:
            ours, peers = (
                case.step(case.ours, resets=case.resets),
                contenders(case.peers_with_resets()),
            )
        else:
            ours, peers = case.step(case.ours), {"torch.nn.GRU": case.step(case.stock)}
        times = interleave({**peers, "ours": ours, **products}, rounds)
        peer, best = min(peers, key=times.get), min(products, key=times.get)
        peak = matrix_peak.FLOPS / times[best]
        flops = 18 * shape.steps * shape.batch * shape.hidden * (shape.inputs + shape.hidden)
        ratios[shape], share = times[peer] / times["ours"], flops / times["ours"] / peak
        ceiling = times[peer] / (flops / peak)
        goal, met = (
            (f"{wanted}x", ratios[shape] >= wanted)
            if wanted <= ceiling and shape not in BOUND_BY_PRODUCTS
            else ("80% of peak", share >= 0.8)
        )
        rows.append(
            [
                shape,
                f"{1e3 * times['ours']:.1f}",
                f"{1e3 * times[peer]:.1f} ({peer})",
                f"{ratios[shape]:.2f}x",
                f"{ceiling:.1f}x",
                f"{share:.0%} of {peak / 1e9:.0f} ({best})",
                goal,
                verdict(met),
            ]
        )
    header = [
        "T, B, input, hidden",
        "ms",
        "peer ms",
        "speed",
        "at peak",
        "share of peak GFLOP/s",
        "target",
        "",
    ]
    print_table("Forward and backward (the last row has 3% resets)", header, rows)
    return ratios


@torch.no_grad()
def inference(rounds: int) -> Ratios:
    rows, ratios = [], {}
    for shape in SPEED_TARGETS:
        case = Case(shape)
        session = gru_peers.onnx_runtime(case.stock, torch.get_num_threads())
        torch.testing.assert_close(session(case.x), case.ours(case.x)[0])
        models = {"ours": case.ours, "torch": case.stock, "onnx": session}
        times = interleave(
            {name: partial(m, case.x) for name, m in models.items()}, rounds, settle=0.1
        )
        ratio = ratios[shape] = times["onnx"] / times["ours"]
        rows.append(
            [
                shape,
                *(f"{1e3 * t:.1f}" for t in times.values()),
                f"{ratio:.2f}x",
                verdict(ratio >= 1.2),
            ]
        )
    header = [
        "T, B, input, hidden",
        "ms",
        "torch.nn.GRU ms",
        "ONNX Runtime ms",
        "speed over ONNX Runtime",
        "target 1.2x",
    ]
    print_table("Inference", header, rows)
    return ratios


def masks(rounds: int) -> None:
    rows = []
    for shape in SPEED_TARGETS:
        case = Case(shape)
        options = {
            "plain": {},
            "resets": {"resets": case.resets},
            "full": {"lengths": torch.full([shape.batch], shape.steps)},
            "random": {"lengths": torch.randint(shape.steps + 1, [shape.batch])},
        }
        plain, *others = interleave(
            {k: case.step(case.ours, **v) for k, v in options.items()}, 3 * rounds
        ).values()
        rows.append(
            [shape, *(f"{t / plain:.2f}" for t in others), verdict(max(others) <= 1.05 * plain)]
        )
    header = ["T, B, input, hidden", "3% resets", "full lengths", "random lengths", "target 1.05"]
    print_table("Time with masks, over the plain call's", header, rows)


def scaling(rounds: int) -> None:
    rows = []
    for shape in SPEED_TARGETS:
        case, long = Case(shape), Case(shape._replace(steps=10 * shape.steps))
        work = {"short": case.step(case.ours), "long": long.step(long.ours)}
        short_time, long_time = interleave(work, max(3, rounds // 3)).values()
        ours, ours_long, stock = map(peak_bytes, [*work.values(), case.step(case.stock)])
        time_growth, memory_growth = long_time / short_time, ours_long / ours
        rows.append(
            [
                shape,
                f"{ours / 1e6:.1f}",
                f"{stock / 1e6:.1f}",
                verdict(ours <= stock),
                f"{time_growth:.1f}x",
                f"{memory_growth:.1f}x",
                verdict(max(time_growth, memory_growth) <= 12),
            ]
        )
    header = [
        "T, B, input, hidden",
        "peak MB",
        "torch.nn.GRU MB",
        "target: no more",
        "time at 10 T",
        "memory at 10 T",
        "target 12x",
    ]
    print_table("Memory, and growth with the length", header, rows)


def draw(path: Path, train: Ratios, infer: Ratios, machine: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    titles = ["Forward + backward, over torch.nn.GRU", "Inference, over ONNX Runtime"]
    labels = [f"{shape}{' *' if shape == WITH_RESETS else ''}" for shape in train]
    for axes, title, ratios in zip(panels, titles, (train, infer), strict=True):
        axes.bar_label(
            axes.barh(labels, list(ratios.values()), color="#2a6f97"), fmt="%.1fx", padding=3
        )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=11)
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].set_ylabel("T, B, input, hidden")
    note = "* trained with 3% resets, over the fastest of a step loop and TorchRL"
    figure.supxlabel(f"Times the peer's speed. {machine}\n{note}", fontsize=9)
    figure.savefig(path, dpi=110)


def main() -> None:
    sections = {f.__name__: f for f in (training, inference, streaming, masks, scaling, startup)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="where to draw training and inference")
    arguments = parser.parse_args()
    chosen = arguments.sections or list(sections)
    if set(chosen) - set(sections):
        parser.error(f"the sections are {', '.join(sections)}")
    if arguments.chart and not {"training", "inference"} <= set(chosen):
        parser.error("--chart needs the sections training and inference")

    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    machine = (
        f"{processor()} ({target.CPU.name}, {8 * target.CPU.vector_bytes}-bit vectors), "
        f"{arguments.threads} threads, float32, torch {torch.__version__}"
    )
    print(machine)
    results = {name: sections[name](arguments.rounds) for name in chosen}
    if arguments.chart:
        draw(arguments.chart, results["training"], results["inference"], machine)


if __name__ == "__main__":
    main()
