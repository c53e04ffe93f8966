"""The whole `torchnerv train` command for the speech recipes, from an empty feature cache.

python scripts/benchmark_speech.py fsdd/manifest.csv
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from measure import print_table, processor, verdict

TARGETS = {"speech_dnn": (0.98, 60), "speech_lstm": (0.97, 180)}  # accuracy, and seconds


def row(manifest: Path, experiment: str, seed: int) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"experiment={experiment}", f"data.path={manifest}", f"output_dir={folder}"]
        command = [sys.executable, "-m", "torchnerv", "train", "trainer.accelerator=cpu", *keys]
        start = time.perf_counter()
        subprocess.check_output(
            [*command, f"seed={seed}"], env=os.environ | {"TORCHNERV_CACHE": folder}
        )
        seconds = time.perf_counter() - start
        metrics = json.loads(Path(folder, "metrics.json").read_text())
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
