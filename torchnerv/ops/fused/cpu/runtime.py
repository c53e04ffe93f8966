"""What generated kernels call: their teamwork, their products, and the rings of their carries.

A carry of delay d has a ring of d + 1 slots, each with a row for each row of the group. Step s
reads slot s and writes slot s + d, modulo d + 1. Its gradient goes the other way.
"""

from typing import NamedTuple

from torchnerv.ops.cpu.job import Index2, Real1, Real2, Real3, Real4
from torchnerv.ops.cpu.matmul import matmul, pack, pack_transposed
from torchnerv.ops.cpu.routine import routine
from torchnerv.ops.cpu.sync import barrier
from torchnerv.ops.cpu.target import TILE_ROWS, TILE_VECTORS
from torchnerv.ops.cpu.vector import add, clear, copy, inline, jit, lanes
from torchnerv.ops.cpu.view import Array
from torchnerv.ops.fused.cpu.frames import Frames, Plan


class Work(NamedTuple):
    """The arguments that all generated kernels have."""

    plan: Plan
    frames: Frames
    whole_tape: int  # if not, no backward pass follows, and each chunk overwrites the last
    counters: Index2  # for the barriers: of each team, of each team's loop, and of all threads
    shared: Real1  # it ends with `fill`
    tape: Real3  # [group, frame, ...]
    sums: Real3  # [thread, 2, ...]: of this chunk, and of the earlier ones
    chunk: Real3  # [group, frame, ...]
    step: Real3  # [group, row, ...]
    panels: Real3  # [thread, ...]: the right factor of an outer product, packed


class Span(NamedTuple):
    """A thread's view of some steps. Its part is the frames `part`, `part + parts` and so on."""

    thread: int
    group: int
    part: int
    parts: int
    step: int  # the first
    start: int  # the first frame, in the group's numbering
    size: int  # frames
    in_chunk: int  # the first frame, counted from the chunk's


@inline
def span(work: Work, thread: int, parts: int, chunk: int, first: int, stop: int) -> Span:
    """The steps from `first` to `stop`, in the chunk that begins at step `chunk`."""
    group = thread // work.plan.parts
    starts = work.frames.starts[group]
    start, part = starts[first], thread - group * work.plan.parts
    return Span(
        thread, group, part, parts, first, start, starts[stop] - start, start - starts[chunk]
    )


@inline
def step_rows(work: Work, now: Span) -> Array:
    return work.step[now.group]


@inline
def chunk_rows(work: Work, now: Span) -> Array:
    return work.chunk[now.group, now.in_chunk :]


@inline
def tape_rows(work: Work, now: Span) -> Array:
    return work.tape[now.group, now.start if work.whole_tape else now.in_chunk :]


@inline
def packed_row(work: Work, now: Span, frame: int) -> int:
    """Where a frame of the span lies in the inputs and outputs."""
    return work.frames.places[now.group, now.start + frame]


@routine
def _meet(work: Work, counter: int, threads: int) -> None:
    barrier(work.counters[counter], threads)


@inline
def meet(work: Work, now: Span) -> None:
    if now.parts > 1:
        _meet(work, 2 * now.group + (now.parts < work.plan.parts), now.parts)


@inline
def meet_all(work: Work) -> None:
    _meet(work, 2 * work.plan.groups, work.plan.groups * work.plan.parts)


@inline
def _share(size: int, unit: int, part: int, parts: int) -> slice:
    units = (size + unit - 1) // unit
    return slice(units * part // parts * unit, units * (part + 1) // parts * unit)


@routine
def _matmul(c: Real2, a: Real2, packed: Real2, accumulate: int) -> None:
    matmul(c, a, packed, accumulate != 0)


@routine
def _multiply(c: Real2, a: Real2, packed: Real2, part: int, parts: int) -> None:
    if parts == 1:
        _matmul(c, a, packed, False)
    elif len(c) >= 2 * TILE_ROWS * parts and len(packed) < 8 * parts:
        rows = _share(len(c), TILE_ROWS, part, parts)
        _matmul(c[rows], a[rows], packed, False)
    else:
        columns = _share(c.shape[1], TILE_VECTORS * lanes(c), part, parts)
        _matmul(c[:, columns], a, packed[_share(len(packed), 1, part, parts)], False)


@inline
def multiply(now: Span, c: Array, a: Array, packed: Array) -> None:
    """One thread's part of `c = a @ b`: some panels, or some rows if those share out better."""
    _multiply(c[: now.size], a[: now.size], packed, now.part, now.parts)


@routine
def _pack(packed: Real2, b: Real2) -> None:
    pack(packed, b)


@routine
def _add_outer(
    sums: Real2, left: Real2, right: Real2, panels: Real2, part: int, parts: int
) -> None:
    rows = _share(len(sums), TILE_ROWS, part, parts)
    _pack(panels, right)
    _matmul(sums[rows], left[:, rows].T, panels, True)


@inline
def add_outer(work: Work, now: Span, sums: Array, left: Array, right: Array) -> None:
    """One thread's part of `sums += left.T @ right`, for its group."""
    panels, size = work.panels[now.thread], now.size
    _add_outer(sums[now.group], left[:size], right[:size], panels, now.part, now.parts)


@routine
def prepare(work: Work, thread: int, packed: Real2, matrix: Real2, transposed: int) -> None:
    """One thread's part of packing a matrix, or its transpose."""
    threads, width = work.plan.groups * work.plan.parts, TILE_VECTORS * lanes(packed)
    panels = packed[_share(len(packed), 1, thread, threads)]
    if transposed:
        pack_transposed(panels, matrix[_share(len(matrix), width, thread, threads)])
    else:
        _pack(panels, matrix[:, _share(matrix.shape[1], width, thread, threads)])


@jit
def _exchange(work: Work, thread: int, ring: Array, state: Array, at_end: int, inward: int) -> None:
    group, parts = thread // work.plan.parts, work.plan.parts
    for i in range(thread % parts, work.plan.rows, parts):
        row, step = work.frames.rows[group, i], work.frames.lengths[group, i] * at_end
        for k in range(len(state) if row >= 0 else 0):
            inside, outside = ring[group, (step + k) % (len(state) + 1), i], state[k, row]
            if inward:
                copy(inside, outside)
            else:
                copy(outside, inside)


@routine
def take_in(work: Work, thread: int, ring: Real4, state: Real3, at_end: int) -> None:
    """Put a state `[d, B, width]` into a ring, for each row's first steps or those past its end."""
    _exchange(work, thread, ring, state, at_end, 1)


@routine
def hand_out(work: Work, thread: int, ring: Real4, state: Real3, at_end: int) -> None:
    _exchange(work, thread, ring, state, at_end, 0)


@routine
def _reset(
    work: Work, ring: Real3, fresh_from: int, count: int, thread: int, gradient: int
) -> None:
    fresh = work.frames.fresh[thread // work.plan.parts, fresh_from:]
    value = 0 if gradient else work.shared[len(work.shared) - 1]
    for i in range(thread % work.plan.parts, count, work.plan.loop_parts):
        for slot in range(len(ring) if fresh[i] else 0):
            for j in range(ring.shape[2]):
                ring[slot, i, j] = value


@inline
def reset(work: Work, now: Span, ring: Array, gradient: bool) -> None:
    """For a step's frames that follow a reset, forget all that a ring holds."""
    if len(work.frames.fresh):
        _reset(work, ring[now.group], now.start, now.size, now.thread, gradient)


@routine
def bank(sums: Real2) -> None:
    """Add a chunk's sums to the earlier ones. One running sum would lose digits."""
    add(sums[1], sums[0])
    clear(sums[0])
