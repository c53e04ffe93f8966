"""Compares fused kernels with the reference backend, for random cells and random graphs.

python scripts/fuzz_fused.py --seeds 0 200

Each is called in float64 with and without lengths and resets, and with its work dealt out to
threads in several ways. A cell also gets a loss of its first output alone.
Compiling takes a few seconds for each seed.
"""

import argparse
import os
import random
import sys
import tempfile
import traceback
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.nn.network.graphs import random_call, random_network, with_backend
from tests.ops.fused.cases import call_of, check, dealt_as, random_cell


def try_seed(seed: int, size: int) -> None:
    """Every fourth seed is a graph of small layers."""
    rng, graph = random.Random(seed), seed % 4 == 3
    if graph:
        drawn = (random_network(k, future=True, mixing=False) for k in count(100 * seed))
        net = with_backend(next(net for net in drawn if "cycle," in net.plan()), "fused")
    else:
        net = random_cell(seed, size)
    for masked in (False, True, True, True):
        shape = rng.randint(1, 12), rng.randint(1, 20), masked, masked and rng.random() < 0.7
        with dealt_as(*(rng.randint(1, 3) for _ in range(3)), chunk=rng.randint(1, 9)):
            check(net, (random_call if graph else call_of)(net, *shape))
    if not graph:
        ignored = [*(edge.text for edge in net.graph.outputs[1:]), *net.state_shapes(1)]
        check(net, call_of(net, 7, 3, True, True), ignored)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 200), metavar=("FROM", "TO"))
    parser.add_argument("--size", type=int, default=16, help="the most instructions in a cell")
    options = parser.parse_args()
    seeds, failed = range(*options.seeds), []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHNERV_CACHE"] = folder
        for seed in seeds:
            try:
                try_seed(seed, options.size)
            except Exception:
                failed.append(seed)
                print(f"Seed {seed}: {traceback.format_exc(-2)}", flush=True)
    print(f"{len(seeds) - len(failed)} of {len(seeds)} agree")
    sys.exit(f"failed: {failed}" if failed else None)


if __name__ == "__main__":
    main()
