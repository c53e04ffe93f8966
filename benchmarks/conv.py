"""What binary weights and the dot penalty add to training, and what packing gains in inference.

python benchmarks/conv.py
"""

import argparse

import torch
from measure import Work, interleave, print_table, processor, verdict
from torch import nn

from torchnerv.nn import Conv2d, collect_penalties, pack_binary

LAYOUTS = {"channels last": torch.channels_last, "contiguous": torch.contiguous_format}

# Batch, channels, filters, side, kernel and groups.
GO_SHAPES = [(batch, width, width, 19, 3, 1) for width in (256, 128) for batch in (1, 32)]
OTHER_SHAPES = [
    (1, 512, 512, 7, 3, 1),
    (8, 96, 256, 27, 5, 1),
    (8, 64, 64, 56, 3, 1),
    (128, 32, 64, 14, 3, 1),
    (8, 64, 256, 56, 1, 1),
    (8, 256, 64, 56, 1, 1),
    (32, 32, 32, 19, 3, 1),
    (32, 128, 128, 28, 3, 128),
    (1, 32, 32, 19, 3, 1),
    (1, 512, 512, 1, 1, 1),
]


def training(layout: torch.memory_format, **options: float) -> Work:
    layer = Conv2d(128, 128, 3, padding=1, **options).to(memory_format=layout)
    x, cotangent = (torch.randn(32, 128, 19, 19).contiguous(memory_format=layout) for _ in range(2))
    leaves = [x.requires_grad_(), *layer.parameters()]

    def work() -> object:
        with collect_penalties(layer) as penalties:
            roots, seeds = [layer(x)], [cotangent]
        if layer.dot:
            roots, seeds = [*roots, penalties.total()], [cotangent, None]
        return torch.autograd.grad(roots, leaves, seeds)

    return work


def training_row(name: str, rounds: int) -> list[object]:
    options = {"float": {}, "dot": {"dot": 1e-3}, "binary": {"binary": True}}
    work = {key: training(LAYOUTS[name], **given) for key, given in options.items()}
    plain, dot, binary = interleave(work, rounds).values()
    added = [(dot / plain - 1, 0.25), (binary / plain - 1, 0.05)]
    return [name, f"{plain * 1e3:.0f}", *(f"{x:+.0%} {verdict(x <= most)}" for x, most in added)]


@torch.no_grad()
def packed_row(shape: tuple[int, ...], target: float, rounds: int) -> list[object]:
    batch, channels, filters, side, kernel, groups = shape
    layer = Conv2d(channels, filters, kernel, padding=kernel // 2, groups=groups, binary=True)
    packed, peer = (
        pack_binary(layer),
        nn.Conv2d(channels, filters, kernel, 1, kernel // 2, 1, groups),
    )
    peer.to(memory_format=torch.channels_last)
    x = torch.randn(batch, channels, side, side).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(packed(x), layer(x), atol=2e-5, rtol=0)
    ours, theirs = interleave({"ours": lambda: packed(x), "peer": lambda: peer(x)}, rounds).values()
    name = f"{channels} to {filters}, {kernel}x{kernel}"
    if groups > 1:
        name += f", {groups} groups"
    return [
        *(name, f"{batch}x{side}x{side}", f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}"),
        *(f"{theirs / ours:.2f}x", f"{target:.2f}x {verdict(theirs / ours >= target)}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds = parser.parse_args().rounds
    print(f"\n{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print_table(
        "Forward and backward, 128 to 128, 3x3, on 32x19x19",
        ["", "float ms", "penalty, target 25%", "binary, target 5%"],
        [training_row(name, rounds) for name in LAYOUTS],
    )
    print_table(
        "Packed inference, channels last",
        ["layer", "input", "ms", "float ms", "speed", "target"],
        [packed_row(shape, 1.5, rounds) for shape in GO_SHAPES]
        + [packed_row(shape, 1 / 1.1, rounds) for shape in OTHER_SHAPES],
    )


if __name__ == "__main__":
    main()
