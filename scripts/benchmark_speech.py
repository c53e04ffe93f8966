"""The whole `torchnerv train` command for the speech recipes, from an empty feature cache.

python scripts/benchmark_speech.py fsdd/manifest.csv
"""

import argparse
from pathlib import Path

import torch
from measure import print_table, processor, trained, verdict

TARGETS = {"speech_dnn": (0.98, 60), "speech_lstm": (0.97, 180)}  # accuracy, and seconds


def row(manifest: Path, experiment: str, seed: int) -> list[object]:
    seconds, metrics = trained(f"experiment={experiment}", f"data.path={manifest}", f"seed={seed}")
    (least, most), accuracy = TARGETS[experiment], metrics["val/utterance_accuracy"]
    goal = f"{least} {verdict(accuracy >= least)}; {most} s {verdict(seconds <= most)}"
    return [
        experiment,
        seed,
        f"{seconds:.0f}",
        f"{metrics['val/accuracy']:.3f}",
        f"{accuracy:.3f}",
        goal,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--experiments", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    print_table(
        f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}",
        ["", "seed", "s", "frame accuracy", "utterance accuracy", "targets"],
        [
            row(given.manifest, name, seed)
            for name in given.experiments
            for seed in range(given.seeds)
        ],
    )


if __name__ == "__main__":
    main()
