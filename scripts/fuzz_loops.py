"""Compares random Python loops with the same loops under `fuse`.

python scripts/fuzz_loops.py --seeds 0 200 [--backend fused]

Each program is called five times, at several lengths, in float64 and in float32. The comparison
covers its variables, attributes, globals and arguments with their aliases, every gradient,
exceptions, printed text, and the generators of Python and NumPy. A program that differs is shrunk
and printed. At the end comes the share of the programs that fused, and why the others did not.

Loops are fused whether or not that pays. "interpreter" compiles no kernels, and is the quicker.
"""

import argparse
import os
import re
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.autofuse.comparing import DifferenceError, check_program, fusing_everything
from tests.autofuse.random_programs import random_program, shrunk


def difference(source: str, folder: Path) -> DifferenceError | None:
    try:
        check_program(source, folder)
    except DifferenceError as error:
        return error
    except SyntaxError:  # The shrinker has deleted the loop of a `break`, or a shared variable.
        pass
    return None


def differs_in(kind: str, folder: Path, source: str) -> bool:
    return getattr(difference(source, folder), "kind", None) == kind


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 200), metavar=("FROM", "TO"))
    parser.add_argument("--size", type=int, default=3, help="the most common parts in a step")
    parser.add_argument("--backend", choices=["interpreter", "fused"], default="interpreter")
    options = parser.parse_args()
    seeds, failed, fused, causes = range(*options.seeds), [], 0, Counter[str]()
    with tempfile.TemporaryDirectory() as name, fusing_everything(options.backend):
        os.environ["TORCHNERV_CACHE"], folder = name, Path(name)
        for seed in seeds:
            source = random_program(seed, options.size)
            try:
                records = check_program(source, folder)
            except DifferenceError as error:
                failed.append(seed)
                source = shrunk(source, partial(differs_in, error.kind, folder))
                print(
                    f"Seed {seed} shrinks to\n{source}\n{difference(source, folder)}\n", flush=True
                )
                continue
            if any(record.fused_steps for record in records):
                fused += 1
            else:
                causes.update({re.sub(r"\S*\d+", "_", str(record.cause)) for record in records})
    print(f"{len(seeds) - len(failed)} of {len(seeds)} agree, and {fused} of those have fused")
    for cause, programs in causes.most_common(20):
        print(f"{programs:6} {cause}")
    if len(seeds) >= 20 and not fused:
        sys.exit("no program was fused, so the comparison shows nothing")
    sys.exit(f"failed: {failed}" if failed else None)


if __name__ == "__main__":
    main()
