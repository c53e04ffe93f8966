"""The whole `torchnerv train` command for the speech recipes.

python benchmarks/speech.py fsdd/manifest.csv
"""

import argparse
from pathlib import Path

import torch
from measure import print_table, processor, trained, verdict

# The keys, and the targets for accuracy and seconds.
RUNS = {
    "speech_dnn": (["experiment=speech_dnn"], (0.98, 60)),
    "speech_dnn_binary": (["experiment=speech_dnn_binary"], (0.95, 600)),
    "speech_lstm": (["experiment=speech_lstm"], (0.97, 180)),
    "speech_lstm, stepped": (["experiment=speech_lstm", "model.backend=stepped"], (0.97, 180)),
}
BYTES_UNDER = {"speech_dnn_binary": 32_000}  # all tensors of the packed model


def row(manifest: Path, experiment: str, seed: int) -> list[object]:
    keys, targets = RUNS[experiment]
    seconds, metrics = trained(*keys, f"data.path={manifest}", f"seed={seed}")
    (least, most), accuracy = targets, metrics["val/utterance_accuracy"]
    goal = f"{least} {verdict(accuracy >= least)}; {most} s {verdict(seconds <= most)}"
    if limit := BYTES_UNDER.get(experiment):
        goal += f"; {limit:,} bytes {verdict(metrics['bytes'] < limit)}"
    return [
        experiment,
        seed,
        f"{seconds:.0f}",
        f"{metrics['val/accuracy']:.3f}",
        f"{accuracy:.3f}",
        f"{metrics['bytes']:,}",
        goal,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--experiments", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    print_table(
        f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}",
        ["", "seed", "s", "frame accuracy", "utterance accuracy", "bytes", "targets"],
        [
            row(given.manifest, name, seed)
            for seed in range(given.seeds)
            for name in given.experiments
        ],
    )


if __name__ == "__main__":
    main()
