"""How a GRU call is dealt out to threads, and the order in which a thread meets its frames.

Each group's rows are sorted by length, longest first. Those still running at a step are then the
first of their group, and padding is never touched. Step s of a row is time s, or time
`length - 1 - s` in reverse. The threads of a team each take a part of the hidden units.
"""

from functools import lru_cache
from typing import NamedTuple

from torchnerv._aliases import moved_from
from torchnerv.ops.cpu.job import Index1, Index2, Mask2
from torchnerv.ops.cpu.sync import barrier
from torchnerv.ops.cpu.teams import plan_teams
from torchnerv.ops.cpu.vector import inline, jit
from torchnerv.ops.cpu.view import Array

__getattr__ = moved_from(__name__)

THREAD_WORK = 100_000  # multiply-adds that pay for waking a thread
_STEP_WORK = 16_000  # multiply-adds per thread that pay for a barrier
_PART_MULTIPLE = 16  # floats in a cache line


class Plan(NamedTuple):
    groups: int
    parts: int
    rows: int  # the most in a group
    units: int  # the most in a part
    inputs: int  # the most input features whose gradient one part computes
    chunk: int  # steps

    @property
    def threads(self) -> int:
        return self.groups * self.parts


def _part_size(total: int, parts: int) -> int:
    return -(-total // (parts * _PART_MULTIPLE)) * _PART_MULTIPLE


@lru_cache(maxsize=256)
def plan(steps: int, batch: int, inputs: int, hidden: int, itemsize: int, threads: int) -> Plan:
    """Split by rows as far as that keeps the tiles full and the weights in cache, then by units."""
    batch = max(batch, 1)
    recurrent = 3 * hidden * hidden
    work = steps * batch * (recurrent + 3 * hidden * inputs)
    threads = max(1, min(threads, work // THREAD_WORK))
    most_parts = min(hidden // (2 * _PART_MULTIPLE), batch * recurrent // _STEP_WORK)
    groups, parts, rows, chunk = plan_teams(
        steps, batch, threads, recurrent * itemsize, most_parts, full_tiles=True
    )
    return Plan(groups, parts, rows, _part_size(hidden, parts), _part_size(inputs, parts), chunk)


class Schedule(NamedTuple):
    plan: Plan
    steps: int
    batch: int
    hidden: int
    reverse: int
    lengths: Index1  # empty if all rows are full
    order: Index1  # from `row_order`; empty if all are full
    resets: Mask2  # [T, B], or empty
    counters: Index2  # for each group's barrier


@inline
def share(schedule: Schedule, thread: int) -> tuple[int, int, slice]:
    """A thread's group, the number of rows in that group, and the thread's hidden units."""
    plan = schedule.plan
    group, part = thread // plan.parts, thread % plan.parts
    rows = (schedule.batch - group + plan.groups - 1) // plan.groups
    start = min(part * plan.units, schedule.hidden)
    return group, rows, slice(start, min(start + plan.units, schedule.hidden))


@inline
def row_of(schedule: Schedule, group: int, i: int) -> tuple[int, int]:
    """The batch index and the length of a group's row `i`."""
    groups = schedule.plan.groups
    if len(schedule.order) == 0:  # no lengths to balance, so a group's rows can be neighbours
        each = schedule.batch // groups
        return group * each + min(group, schedule.batch - groups * each) + i, schedule.steps
    b = schedule.order[group + i * groups]
    return b, schedule.lengths[b]


@inline
def meet(schedule: Schedule, group: int) -> None:
    if schedule.plan.parts > 1:
        barrier(schedule.counters[group], schedule.plan.parts)


@jit
def list_frames(schedule: Schedule, thread: int, first: int, frames: Array, starts: Array) -> int:
    """List the real frames of the chunk that begins at step `first`, and return its steps.

    `frames[starts[s]:starts[s + 1]]` are those of its step s, each as its time, its batch index,
    and whether it starts from a zero state.
    """
    group, rows, _ = share(schedule, thread)
    steps = min(schedule.plan.chunk, row_of(schedule, group, 0)[1] - first)
    count = starts[0] = 0
    for s in range(steps):
        for i in range(rows):
            b, length = row_of(schedule, group, i)
            if first + s >= length:
                break
            t = length - 1 - (first + s) if schedule.reverse else first + s
            border = t + schedule.reverse  # in reverse, a reset at t + 1 is what cuts t off
            frames[count, 0] = t
            frames[count, 1] = b
            frames[count, 2] = (
                border < min(length, len(schedule.resets)) and schedule.resets[border, b] != 0
            )
            count += 1
        starts[s + 1] = count
    return steps
