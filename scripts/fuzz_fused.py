"""Compares fused kernels with plain loops, for random steps, random cells and random graphs.

python scripts/fuzz_fused.py --seeds 0 200 [--backend triton]

Each is called with and without lengths and resets, and with its work divided among threads in
several ways. A step of `scan` is changed between its calls. A cell of a `Network` also gets a loss
of its first output alone. Each seed takes a second or two. Without a GPU, "triton" runs in Triton's
interpreter with every access checked, and takes ten times as long.
"""

import argparse
import os
import random
import sys
import tempfile
import traceback
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.loops.cases import call_of, check, divided_as
from tests.loops.random_steps import fuzz_scan, random_cell
from tests.nn.network.graphs import random_call, random_network, with_backend


def try_seed(seed: int, size: int, backend: str) -> None:
    """Every other seed is a step of `scan`, and every fourth a graph of small layers."""
    if seed % 2 == 0:
        fuzz_scan(seed, size, backend=backend)
        return
    rng, graph = random.Random(seed), seed % 4 == 3
    if graph:
        drawn = (random_network(k, future=True, mixing=False) for k in count(100 * seed))
        net = with_backend(next(net for net in drawn if "cycle," in net.plan()), backend)
    else:
        net = with_backend(random_cell(seed, size), backend)
    for masked in (False, True, True, True):
        shape = rng.randint(1, 12), rng.randint(1, 20), masked, masked and rng.random() < 0.7
        with divided_as(*(rng.randint(1, 3) for _ in range(3)), chunk=rng.randint(1, 9)):
            check(net, (random_call if graph else call_of)(net, *shape))
    if not graph:
        ignored = [*(edge.text for edge in net.graph.outputs[1:]), *net.state_shapes(1)]
        check(net, call_of(net, 7, 3, True, True), ignored)


def setting(backend: str) -> AbstractContextManager[object]:
    if backend == "fused":
        return nullcontext()
    if torch.cuda.is_available():
        return torch.device("cuda")
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    from tests.compiler.backends.triton.sanitizer import sanitized

    return sanitized()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 200), metavar=("FROM", "TO"))
    parser.add_argument("--size", type=int, default=16, help="the most instructions in a cell")
    parser.add_argument("--backend", choices=["fused", "triton"], default="fused")
    options = parser.parse_args()
    seeds, failed = range(*options.seeds), []
    with tempfile.TemporaryDirectory() as folder, setting(options.backend):
        os.environ["TORCHNERV_CACHE"] = folder
        for seed in seeds:
            try:
                try_seed(seed, options.size, options.backend)
            except Exception:
                failed.append(seed)
                print(f"Seed {seed}: {traceback.format_exc(-2)}", flush=True)
    print(f"{len(seeds) - len(failed)} of {len(seeds)} agree")
    sys.exit(f"failed: {failed}" if failed else None)


if __name__ == "__main__":
    main()
