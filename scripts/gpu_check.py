"""Runs every GPU test of the project and then the GPU benchmarks, and prints their tables.

python scripts/gpu_check.py

It needs torch, Triton, Lightning, Numba, pytest, pytest-xdist and Hypothesis, but not Hydra,
data or an installed torchnerv. TorchRL is timed if it is there.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from measure import print_table

ROOT = Path(__file__).parents[1]
SECONDS = 470  # for everything; a kernel that hangs is stopped

TESTS = ["-m", "pytest", "-q", "--tb=short", "-m", "gpu", "--ignore", "tests/cli"]
TESTS += ["-p", "no:hydra_pytest"]
BENCHMARKS = {
    "GRU, float32": ["scripts/benchmark_gru_gpu.py"],
    "GRU, bfloat16": ["scripts/benchmark_gru_gpu.py", "--dtype", "bfloat16"],
}


def outcome(arguments: list[str], seconds: float, environment: dict[str, str]) -> str:
    try:
        code = subprocess.call(
            [sys.executable, *arguments], cwd=ROOT, env=environment, timeout=max(0, seconds)
        )
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"
    return "FAILED" if code else "ok"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="without a GPU: collect the tests, and run tiny benchmarks in Triton's interpreter",
    )
    rehearse = parser.parse_args().rehearse
    if not rehearse and not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU. --rehearse tries the script itself without one.")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "TRITON_INTERPRET": str(int(rehearse)),
    }
    # Several processes, because most of the tests' time goes to compiling kernels.
    parallel = ["-n", "auto", "--maxprocesses", "8"]
    stages = {"tests": TESTS + (["--collect-only", "-q"] if rehearse else parallel)}
    stages |= {name: command + ["--rehearse"] * rehearse for name, command in BENCHMARKS.items()}

    deadline, rows = time.monotonic() + SECONDS, []
    for name, arguments in stages.items():
        start = time.monotonic()
        result = outcome(arguments, deadline - start, environment)
        rows.append([name, result, f"{time.monotonic() - start:.0f}"])
    card = "No GPU (a rehearsal)" if rehearse else torch.cuda.get_device_name()
    print_table(f"{card}, torch {torch.__version__}", ["", "result", "s"], rows)
    sys.exit(any(result != "ok" for _, result, _ in rows))


if __name__ == "__main__":
    main()
