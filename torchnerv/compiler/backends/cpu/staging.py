"""Copies a chunk of a narrow loop's sequence to and from vectors that go across its rows.

Where a step's rows do not lie side by side, as when the batch comes first, a step would take longer
to gather its elements than to compute. So they are transposed beforehand, in squares of vectors.
"""

from typing import NamedTuple

import torch

from torchnerv.compiler.backends.cpu.primitives import vectors
from torchnerv.compiler.backends.cpu.primitives.routine import Routine
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    I64,
    Bool,
    Int,
    builder,
    either,
    loop,
    prefetch,
    select,
    stack_slot,
)
from torchnerv.compiler.backends.cpu.primitives.views import View

DTYPE = torch.int32
"""`transfer` only moves elements, and so serves all dtypes of this size."""


def _square(frames: View, start: Int, length: Int, stage: Int, outwards: Bool) -> None:
    """Copy up to a vector of each row's elements, which begin at `start` for the first row."""
    (rows, _), (by_row, _), lanes = frames.shape, frames.strides, frames.lanes
    vector_bytes, mask = lanes * DTYPE.itemsize, vectors.first_lanes(length, lanes)
    square = Int(builder().ptrtoint(stack_slot(mask.to(DTYPE).value.type, lanes), I64))
    for i in loop(select(outwards, 0, rows)):
        vectors.store(
            square + i * vector_bytes, vectors.load_masked(start + i * by_row, DTYPE, mask)
        )
    source, to = select(outwards, stage, square), select(outwards, square, stage)
    before = [vectors.load(source + k * vector_bytes, DTYPE) for k in range(lanes)]
    for k, after in enumerate(vectors.transposed(before)):
        vectors.store(to + k * vector_bytes, after)
    for i in loop(select(outwards, rows, 0)):
        vectors.store_masked(
            start + i * by_row, vectors.load(square + i * vector_bytes, DTYPE), mask
        )
    for i in loop(select(rows == lanes, rows, 0)):
        prefetch(start + (lanes + i) * by_row, locality=2)  # for the next block


@Routine
def transfer(frames: View, stage: Int, size: Int, outwards: Int) -> None:
    """Copy frames of `size` elements to a stage, or from it.

    Args:
        frames: The first element of each row and step.
        stage: The address of a vector for each element of each step, with a lane for each row.
            There must be room for a square after them.
    """
    steps, (by_row, by_step), lanes = frames.shape[1], frames.strides, frames.lanes
    is_one_run, vector_bytes = by_step == size * DTYPE.itemsize, lanes * DTYPE.itemsize
    length = select(is_one_run, steps * size, size)
    with either((by_row == 0) & (size == 1) & (outwards == 0)) as (all_alike, different):
        with all_alike:
            for step in loop(steps):
                vectors.store(stage + step * vector_bytes, frames[0, step].splat())
        with different:
            for run in loop(select(is_one_run, 1, steps)):
                for j in loop(0, length, lanes):
                    start = frames.address + run * by_step + j * DTYPE.itemsize
                    at = stage + (run * size + j) * vector_bytes
                    _square(frames, start, length - j, at, outwards != 0)


class Stage(NamedTuple):
    """Where the steps of a chunk find a sequence, which is in place if its rows lie side by side.

    Attributes:
        start, by_step: The address of the first step's vectors, and the bytes to the next step's.
        frames, memory: What `transfer` takes. There are no frames if it is in place.
    """

    start: Int
    by_step: Int
    frames: View
    memory: Int


def stage_for(frames: View, size: int, memory: Int) -> Stage:
    """Return the stage for `[rows, steps]` frames of `size` elements, in the `memory` given."""
    (rows, steps), (by_row, by_step) = frames.shape, frames.strides
    in_place = ((by_row == DTYPE.itemsize) | (rows == 1)) & (Int(size) == 1)
    # The stage has the steps in the order of their memory.
    sign, skipped = select(by_step < 0, -1, 1), select(by_step < 0, steps - 1, 0)
    shape, lowest = (rows, select(in_place, 0, steps)), frames.address + skipped * by_step
    vector_bytes = frames.lanes * DTYPE.itemsize
    return Stage(
        select(in_place, frames.address, memory + skipped * size * vector_bytes),
        select(in_place, by_step, sign * size * vector_bytes),
        View(lowest, DTYPE, shape, (by_row, sign * by_step)),
        memory,
    )
