"""The whole `torchnerv train` command for the image recipes and Go.

python benchmarks/images.py --fashion --cifar FOLDER --alexnet FOLDER --go GAMES
"""

import argparse

import torch
from measure import print_table, processor, trained, verdict

FASHION = {
    "float": ["model.binary=false"],
    "binary": [],
    "binary, dot=0.0002": ["model.dot=0.0002"],
}
SHORT_CIFAR = ["experiment=cifar10", "trainer.max_steps=2500", "trainer.val_check_interval=2500"]
SHORT_ALEXNET = [
    *("experiment=alexnet", "data.batch_size=16", "optimizer.lr=0.001"),
    *("trainer.max_steps=150", "trainer.val_check_interval=150"),
]


def row(name: str, keys: list[str], least: float = 0, most: int = 0) -> list[str]:
    seconds, metrics = trained(*keys)
    figures = [f"{metrics[f'val/{key}']:.3f}" for key in ("loss", "accuracy", "cosine")]
    goal = (
        f"{least} {verdict(metrics['val/accuracy'] >= least)}; {most} s {verdict(seconds <= most)}"
    )
    return [name, f"{seconds:.0f}", *figures, goal if least else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", action="store_true", help="Debian's dataset-fashion-mnist")
    parser.add_argument("--cifar", help="CIFAR-10, in any form")
    parser.add_argument("--alexnet", help="a small folder of class folders")
    parser.add_argument("--go", help="SGF files")
    parser.add_argument("--seed", type=int, default=0)
    given, rows = parser.parse_args(), []
    seed = f"seed={given.seed}"
    for name, keys in FASHION.items() if given.fashion else ():
        targets = () if keys else (0.91, 120)
        rows.append(row(f"binary_cnn, {name}", ["experiment=binary_cnn", seed, *keys], *targets))
    if given.fashion:
        rows.append(row("binary_net", ["experiment=binary_net", seed], 0.89, 600))
    if given.cifar:
        rows.append(row("cifar10, short", [*SHORT_CIFAR, seed, f"data.path={given.cifar}"]))
    if given.alexnet:
        rows.append(row("alexnet, short", [*SHORT_ALEXNET, seed, f"data.path={given.alexnet}"]))
    if given.go:
        rows.append(row("go", ["experiment=go", seed, f"data.path={given.go}"], 0.33, 600))
    print_table(
        f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}",
        ["", "s", "val/loss", "val/accuracy", "val/cosine", "targets"],
        rows,
    )


if __name__ == "__main__":
    main()
