"""How the rows of a recurrent call are shared out among threads.

Rows are divided among groups, which never wait for each other. The threads of one group are a
team: they share each product, and so meet at a barrier in every step. That serves small batches,
and weights too large for one core's cache.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torchnerv.compiler.backends.cpu.primitives import target

_CORE_CACHE = 400_000  # bytes of the loop's weights that stay in a core's own cache
_SHARED_CACHE = 2_000_000  # bytes that a thread may stream from further away at every step,
_MANY_ROWS = 16  # if it has this many rows to spend them on
_CHUNK_FRAMES = 128  # frames that are projected, or summed into a weight's gradient, at once


class Teams(NamedTuple):
    groups: int
    parts: int  # threads in a team
    rows: int  # the most in a group
    chunk: int  # steps


def plan_teams(
    steps: int, batch: int, threads: int, weight_bytes: int, most_parts: int, full_tiles: bool
) -> Teams:
    """Split by rows as far as that keeps the loop's weights in cache, and then within teams.

    Args:
        full_tiles: Whether a team is also better than groups whose rows do not fill a tile, as it
            is where a step has a single barrier.
    """
    room = _SHARED_CACHE if batch >= threads * _MANY_ROWS else _CORE_CACHE
    wanted = -(-weight_bytes // room)
    if wanted > 1 or full_tiles:
        wanted = max(wanted, -(-threads // -(-batch // target.CPU.tile_rows)))
    parts = max(
        range(1, max(1, min(threads, most_parts)) + 1),
        key=lambda parts: (parts * min(batch, threads // parts), -abs(parts - wanted)),
    )
    groups = min(batch, threads // parts)
    rows = -(-batch // groups)
    return Teams(groups, parts, rows, max(1, min(steps, _CHUNK_FRAMES // rows)))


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
