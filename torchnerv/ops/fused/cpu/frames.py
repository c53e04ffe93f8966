"""How a call's rows are dealt out to threads, and the order in which those meet their frames.

Rows are shared out among groups, which never wait for each other. A group numbers its frames step
by step, and within a step by falling length, so padding is never touched. Step s of a row is time
s, or time `length - 1 - s` in reverse.

The threads of one group are a team. They share out the rows of a block and the columns of a
product, and meet around each product. That serves small batches, and large weights.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from torchnerv.ops.cpu.job import NO_MATRIX, Index1, Index2, Mask2
from torchnerv.ops.cpu.target import TILE_ROWS
from torchnerv.ops.fused.cell import Sequences

_THREAD_WORK = 400_000  # multiply-adds that pay for waking a thread
_STEP_WORK = 50_000  # multiply-adds per thread that pay for meeting twice in a step
_FEW_ROWS = 3  # fewer take as long, since they wait for the weights
_CORE_CACHE = 400_000  # bytes of the loop's weights that stay in a core's own cache
_SHARED_CACHE = 2_000_000  # bytes that a thread may stream from further away at every step,
_MANY_ROWS = 16  # if it has this many rows to spend them on
_CHUNK_FRAMES = 128


class Plan(NamedTuple):
    groups: int
    parts: int  # threads in a team
    loop_parts: int  # those of them that take part in the loop
    rows: int  # the most in a group
    chunk: int  # steps

    @property
    def threads(self) -> int:
        return self.groups * self.parts


@lru_cache(maxsize=256)
def plan(steps: int, batch: int, in_loop: int, in_all: int, itemsize: int, threads: int) -> Plan:
    """Split by rows as far as that keeps the weights in cache, given a frame's multiply-adds."""
    threads = max(1, min(threads, steps * batch * in_all // _THREAD_WORK))
    room = _SHARED_CACHE if batch >= threads * _MANY_ROWS else _CORE_CACHE
    wanted = -(-in_loop * itemsize // room)
    if wanted > 1:
        wanted = max(wanted, threads // -(-batch // TILE_ROWS))
    parts = max(
        range(1, threads + 1),
        key=lambda parts: (parts * min(batch, threads // parts), -abs(parts - wanted)),
    )
    groups = min(batch, threads // parts)
    rows = -(-batch // groups)
    loop_parts = max(1, min(parts, max(rows, _FEW_ROWS) * in_loop // _STEP_WORK))
    return Plan(groups, parts, loop_parts, rows, max(1, min(steps, _CHUNK_FRAMES // rows)))


class Frames(NamedTuple):
    """Each has a row for each group."""

    steps: Index1
    starts: Index2  # the first frame of each step, and then the number of frames
    places: Index2  # of each frame among the packed rows
    fresh: Mask2  # whether a frame is the first after a reset; empty without resets
    rows: Index2  # the batch index of each of its rows, and then -1
    lengths: Index2


def _frames(sequences: Sequences, groups: int) -> Frames:
    steps, batch, given, resets, reverse, _ = sequences
    lengths = np.full(batch, steps) if given is None else np.array(given.tolist())
    order, step = np.argsort(-lengths, kind="stable"), np.arange(steps)[:, None]
    counts = (step < lengths).sum(1)
    offsets, most = counts.cumsum() - counts, -(-batch // groups)
    # Dealing unequal rows like cards balances the groups. Equal ones stay neighbours in memory.
    dealt = [np.arange(group, batch, groups) for group in range(groups)]
    teams = np.array_split(np.arange(batch), groups) if given is None else dealt
    starts, rows = np.zeros((groups, steps + 1), np.int64), np.full((groups, most), -1, np.int64)
    places = np.zeros((groups, lengths[order[teams[0]]].sum()), np.int64)
    fresh = np.zeros(places.shape, np.bool_)
    cuts = None if resets is None else resets.clone().numpy()
    for group, ranks in enumerate(teams):
        rows[group, : len(ranks)] = own = order[ranks]
        running = step < lengths[own]
        (s, i), starts[group, 1:] = running.nonzero(), running.sum(1).cumsum()
        t = lengths[own][i] - 1 - s if reverse else s
        places[group, : len(s)] = offsets[t] + ranks[i]
        if cuts is not None:  # in reverse, a reset at t + 1 is what cuts t off
            fresh[group, : len(s)] = cuts[t + (reverse & (s > 0)), own[i]] & (
                (s > 0) | (not reverse)
            )
    tables = lengths[rows[:, 0]], starts, places, fresh, rows, lengths[rows]
    frames = Frames(*map(torch.from_numpy, tables))
    return frames._replace(fresh=NO_MATRIX) if resets is None else frames


_plain_frames = lru_cache(maxsize=16)(_frames)


def frames_of(sequences: Sequences, groups: int) -> Frames:
    plain = sequences.lengths is None and sequences.resets is None
    return (_plain_frames if plain else _frames)(sequences, groups)
