"""Packed layers with binary input beside torch's float ones, on one core, from floats to floats.

python benchmarks/binary_input.py

With AVX-512, a second table holds both sides to AVX2.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from measure import interleave, print_table, processor, verdict
from torch import Tensor, nn

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.nn import Conv1d, Conv2d, Linear, pack_binary

LAYOUTS = {"channels last": torch.channels_last, "contiguous": torch.contiguous_format}
ONLY_AVX2 = {
    "TORCHNERV_CPU_TARGET": f"{target.CPU.triple} haswell +avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

# For each width of a 3x3 layer: the batch and the side of its inputs.
IMAGES = {256: [(1, 7), (1, 19), (1, 56), (8, 14)], 64: [(1, 19), (1, 56), (8, 32), (8, 56)]}

# Our layer, torch's, their arguments and the input's shape.
OTHERS = [
    (Conv2d, nn.Conv2d, (256, 256, 1), (1, 256, 28, 28)),
    (Conv2d, nn.Conv2d, (16, 32, 3), (8, 16, 28, 28)),
    (Conv1d, nn.Conv1d, (128, 128, 5), (1, 128, 1000)),
    (Linear, nn.Linear, (3136, 256), (1, 3136)),
    (Linear, nn.Linear, (3136, 256), (256, 3136)),
    (Linear, nn.Linear, (4096, 4096), (1, 4096)),
    (Linear, nn.Linear, (64, 10), (1, 64)),
]


def instructions() -> tuple[str, dict[int, float]]:
    """The name of those that the kernel uses, and the target for each width."""
    if target.CPU.has("avx512vpopcntdq"):
        return "AVX-512 with its population count", {256: 10, 64: 3}
    if target.CPU.has("avx512f"):
        return "AVX-512 without its population count", {64: 3}
    return ("AVX2", {256: 5, 64: 3}) if target.CPU.has("avx2") else ("neither AVX2 nor AVX-512", {})


@torch.no_grad()
def timed(
    kind: Callable[..., nn.Module], peer: nn.Module, x: Tensor, goal: float | None, rounds: int
) -> list[object]:
    layer = kind(binary=True, binary_input=True).eval()
    packed = pack_binary(layer)
    torch.testing.assert_close(packed(x), layer(x), atol=1e-4, rtol=0)
    ours, theirs = interleave({"ours": lambda: packed(x), "peer": lambda: peer(x)}, rounds).values()
    judged = f"{goal}x {verdict(theirs / ours >= goal)}" if goal else ""
    return [f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{theirs / ours:.1f}x", judged]


def table(rounds: int) -> None:
    (name, targets), rows = instructions(), []
    for width, images in IMAGES.items():
        for (batch, side), (order, layout) in product(images, LAYOUTS.items()):
            sizes = width, width, 3, 1, 1
            peer = nn.Conv2d(*sizes).to(memory_format=layout)
            x = torch.randn(batch, width, side, side).contiguous(memory_format=layout)
            times = timed(partial(Conv2d, *sizes), peer, x, targets.get(width), rounds)
            rows.append([f"{width} to {width}, 3x3", f"{batch}x{side}x{side}, {order}", *times])
    for ours, theirs, sizes, shape in OTHERS:
        times = timed(partial(ours, *sizes), theirs(*sizes), torch.randn(shape), None, rounds)
        rows.append([f"{ours.__name__}{sizes}", list(shape), *times])
    print_table(
        f"Binary input on one core, {name}",
        ["layer", "input", "ms", "float ms", "speed", "target"],
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"\n{processor()}, torch {torch.__version__} with {capability}", flush=True)
    table(rounds)
    if target.CPU.has("avx512f"):
        subprocess.run([sys.executable, *sys.argv], env=os.environ | ONLY_AVX2, check=True)


if __name__ == "__main__":
    main()
