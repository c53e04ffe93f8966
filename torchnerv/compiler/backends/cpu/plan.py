"""How a call's rows are shared out among threads, and the order in which those meet their frames.

Rows are divided among groups, which never wait for each other. The threads of one group are a
team: they share each product, and so meet at a barrier in every step. That serves small batches,
and weights too large for one core's cache.

Each group's rows are sorted by length, longest first. The rows that run at a step are then the
first of their group in both directions, and the group numbers its frames step by step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from torchnerv.compiler.backends.cpu.memory_map import block_rows
from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.ir.loop import Extent

_THREAD_WORK = 400_000  # multiply-adds that pay for waking a thread
_STEP_WORK = 50_000  # multiply-adds per thread that pay for a barrier in a step
_MOST_CHUNK_WORK = 2**32  # multiply-adds per thread, since a kernel pauses only between chunks
_STRETCH_WORK = 2**22  # multiply-adds per thread, beside which a look at the clock costs nothing
_FEW_ROWS = 3  # fewer take as long, since they wait for the weights
_CORE_CACHE = 400_000  # bytes of the loop's weights that stay in a core's own cache
_STREAMED, _MOST_STREAMED = 2**17, 2**21  # bytes that a step may fetch for each row, and in all
_CHUNK_FRAMES = 128  # frames that are projected, or summed into a weight's gradient, at once
_CHUNK_ROWS = 512  # the most rows that the products of those frames have together
_BAND_CARRIES = 2**14  # bytes, which stay in the first-level cache with their next values
_BAND_TAPE = 2**16  # bytes of a replay's tape, which stay in the second beside the sequences
_CHECKPOINT_STEPS = 16  # the fewest from one checkpoint to the next


class Cost(NamedTuple):
    """The work of one frame, in multiply-adds, and the bytes of the weights in the loop.

    Attributes:
        band: The most rows in a band, or 0 if all rows keep in step.
        replayed_bytes: Those of a frame's tape, if the backward pass makes that again.
        depth: The most rows that a product has in one frame, as it has if that is a whole batch.
        barriers: How often a team would meet in a step.
    """

    in_loop: int
    products: int
    total: int
    weight_bytes: int
    band: int = 0
    replayed_bytes: int = 0
    depth: int = 1
    barriers: int = 1


class Division(NamedTuple):
    groups: int
    parts: int  # threads in a team
    loop_parts: int  # those of them that take part in the loop
    rows: int  # the most in a group
    chunk: int  # steps
    stretch: int = 1  # chunks from one look at the clock to the next
    band: int = 1  # rows


@dataclass(frozen=True)
class Plan:
    """A call's work. Step s is time s, or time `steps - 1 - s` in reverse.

    Attributes:
        starts: `[groups, steps + 3]`: the number of each step's first frame, and then how many
            frames the group has, how many rows, and how many frames the groups before it have.
        members: `[groups, rows, 3]`: each row's place in the batch, its first step and its stop.
        frames: Of all groups.
        bounds: Where vectors go across the rows, all of the above counts blocks of rows, and this
            has each row's first step and its stop, as `[blocks, 2, rows]`.
    """

    extent: Extent
    division: Division
    starts: np.ndarray
    members: np.ndarray
    frames: int
    bounds: np.ndarray | None = None

    @property
    def threads(self) -> int:
        return self.division.groups * self.division.parts

    @cached_property
    def addresses(self) -> list[int]:
        """Those of `starts`, `members` and `bounds`."""
        return [0 if x is None else x.ctypes.data for x in (self.starts, self.members, self.bounds)]


def band_rows(carry_bytes: int) -> int:
    """Return the most rows in a band, given the size of one row's carries."""
    return max(1, min(_BAND_CARRIES // max(carry_bytes, 1), _CHUNK_FRAMES))


def _team_size(batch: int, threads: int, weight_bytes: int) -> int:
    """Split by rows as far as that keeps the loop's weights in cache, and then within teams."""
    room = min(max(batch // threads * _STREAMED, _CORE_CACHE), _MOST_STREAMED)
    if (wanted := -(-weight_bytes // room)) > 1:
        tiles = -(-batch // target.CPU.tile_rows)
        wanted = max(wanted, -(-threads // tiles))
    return max(
        range(1, threads + 1),
        key=lambda parts: (parts * min(batch, threads // parts), -abs(parts - wanted)),
    )


@lru_cache(maxsize=256)
def divide(steps: int, batch: int, cost: Cost, threads: int) -> Division:
    threads = max(1, min(threads, steps * batch * cost.total // _THREAD_WORK))
    parts = _team_size(batch, threads, cost.weight_bytes) if cost.products else 1
    groups = min(batch, threads // parts)
    rows = -(-batch // groups)
    between_barriers = max(rows, _FEW_ROWS) * cost.in_loop // cost.barriers
    loop_parts = max(1, min(parts, between_barriers // _STEP_WORK))
    # A byte of weights that no cache holds takes as long to fetch as two multiply-adds or more.
    step_work = max(1, max(rows * cost.total, 2 * cost.weight_bytes) // parts)
    band = min(rows, cost.band or rows)
    chunk = min(_CHUNK_FRAMES, _CHUNK_ROWS // cost.depth) // band
    if cost.replayed_bytes:
        frames = min(_BAND_TAPE // cost.replayed_bytes, _CHUNK_FRAMES * _CHECKPOINT_STEPS)
        band = max(1, min(band, frames // _CHECKPOINT_STEPS))
        chunk = max(_CHECKPOINT_STEPS, min(frames, _CHUNK_FRAMES) // band)
    chunk = max(1, min(steps, chunk, _MOST_CHUNK_WORK // step_work))
    stretch = 1 << (_STRETCH_WORK // (chunk * step_work)).bit_length()
    return Division(groups, parts, loop_parts, rows, chunk, stretch, band)


def divide_weights(steps: int, batch: int, cost: Cost, threads: int) -> Division:
    """Return one team, for a few frames whose time goes into reading the weights."""
    parts = max(1, min(threads, (1 + steps * batch // _FEW_ROWS) * cost.products // _THREAD_WORK))
    return Division(1, parts, parts, batch, steps)


def row_order(lengths: Sequence[int], groups: int) -> list[int]:
    """The rows in such an order that group g has every `groups`-th from g on, longest first.

    Dealing them like cards balances the groups. Neighbours are kept together if that does nearly as
    well, because cores that write side by side take cache lines from each other.
    """
    by_length = partial(sorted, key=lengths.__getitem__, reverse=True)
    dealt = by_length(range(len(lengths)))
    together, start = dealt.copy(), 0
    for group in range(groups):
        stop = start + len(dealt[group::groups])
        together[group::groups], start = by_length(range(start, stop)), stop

    def longest(order: list[int]) -> int:
        return max(sum(lengths[b] for b in order[group::groups]) for group in range(groups))

    return together if longest(together) <= 1.05 * longest(dealt) else dealt


@lru_cache(maxsize=32)
def plan(extent: Extent, division: Division) -> Plan:
    (steps, batch, given, reverse), groups = extent, division.groups
    lengths = [steps] * batch if given is None else list(given)
    order = np.array(row_order(lengths, groups))
    starts = np.zeros((groups, steps + 3), np.int64)
    members = np.zeros((groups, division.rows, 3), np.int64)
    for group in range(groups):
        rows = order[group::groups]
        own = np.take(lengths, rows)
        running = len(rows) - np.bincount(own, minlength=steps + 1).cumsum()[:steps]
        starts[group, 1:-1] = np.append((running[::-1] if reverse else running).cumsum(), len(rows))
        first = steps - own if reverse else np.zeros_like(own)
        members[group, : len(rows)] = np.stack([rows, first, first + own], 1)
    starts[1:, -1] = starts[:-1, steps].cumsum()
    return Plan(extent, division, starts, members, int(starts[:, steps].sum()))


@lru_cache(maxsize=32)
def plan_blocks(extent: Extent, division: Division) -> Plan:
    """Return the plan for vectors that go across the rows."""
    (steps, batch, lengths, reverse), rows = extent, block_rows()
    blocks, own = -(-batch // rows), np.array(lengths or steps)
    bounds = np.full((2, blocks * rows), -1, np.int32)
    bounds[0, :batch] = steps - own if reverse else 0
    bounds[1, :batch] = steps if reverse else own
    whole = plan(Extent(steps, blocks, None, reverse), division)
    return replace(whole, bounds=bounds.reshape(2, blocks, rows).swapaxes(0, 1).copy())
