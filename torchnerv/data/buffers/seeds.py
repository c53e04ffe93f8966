"""The seed of a buffer that was given none."""

import os
from contextvars import ContextVar

RUN_SEED: ContextVar[int | None] = ContextVar("RUN_SEED", default=None)
"""Set by a command, which cannot use `seed_everything`: that would undo each rank's own seed."""


def run_seed() -> int:
    """Return the seed of the running command, or else `lightning.seed_everything`'s, or else 0.

    Both are alike on all ranks, which torch's own seed need not be.
    """
    seed = RUN_SEED.get()
    return int(os.environ.get("PL_GLOBAL_SEED") or 0) if seed is None else seed
