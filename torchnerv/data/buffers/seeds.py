"""The seed of a buffer that was given none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

RUN_SEED: ContextVar[int | None] = ContextVar("RUN_SEED", default=None)
"""A seed that all ranks are known to share. A command sets it, since `lightning.seed_everything`
would undo each rank's own seed."""


def run_seed() -> int:
    """Return `RUN_SEED` if it is set, or else `lightning.seed_everything`'s seed, or else 0."""
    seed = RUN_SEED.get()
    return int(os.environ.get("PL_GLOBAL_SEED") or 0) if seed is None else seed


@contextmanager
def following(seed: int | None) -> Iterator[None]:
    """Give that seed to the buffers that are made within, if it is not None."""
    token = RUN_SEED.set(RUN_SEED.get() if seed is None else seed)
    try:
        yield
    finally:
        RUN_SEED.reset(token)
