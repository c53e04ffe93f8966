"""Where a kernel finds its arguments and its scratch memory.

A kernel takes the address of int64 words: a `Header`, each tensor's address, each one's strides,
the numbers, zeros that serve as counters, and last the two flags of `pauses`. The scratch memory
has a part for all threads with the packed weights, a part for each thread, and a part for each
group of rows.
"""

import math
from typing import Any, NamedTuple

import torch

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.matmul import packed_shape
from torchnerv.compiler.backends.cpu.primitives.scalars import Int
from torchnerv.compiler.backends.cpu.primitives.target import CACHE_LINE
from torchnerv.compiler.ir.loop import ROLES
from torchnerv.compiler.ir.schedule import Schedule
from torchnerv.compiler.ir.values import Block, Value, leaf
from torchnerv.compiler.passes.columns import Sharing, share_features

SHARE_UNIT = 16  # a thread that keeps to its own features has a multiple of this many
SORT_ROWS = 3  # the keys, their positions, and a copy of the keys
COUNTER_WORDS = 16  # so that no two counters share a cache line
TENSOR_WORDS = 3  # the address at the first step, and the bytes to the next step and the next row
_MOST_STAGED = 16  # elements of a frame


class Header(NamedTuple):
    """The first words of a kernel's arguments, as the kernel sees them."""

    groups: Int
    parts: Int  # threads in a team
    loop_parts: Int  # those of them that take part in the loop
    rows: Int  # the most in a group
    chunk: Int  # steps
    stretch: Int  # chunks from one look at the clock to the next, which is a power of two
    band: Int  # the most rows that go through a chunk together, if they are independent
    steps: Int
    milliseconds: Int  # after which the kernel pauses
    starts: Int  # the address of `Plan.starts`
    members: Int  # the address of `Plan.members`
    bounds: Int  # the address of `Plan.bounds`
    thread_bytes: Int
    group_bytes: Int
    scratch: Int
    tape: Int


def block_rows() -> int:
    """Return the number of rows in a block, where vectors go across the rows."""
    return target.CPU.vector_bytes // 4


def counter_words(groups: Any) -> Any:
    """Return how many words follow the numbers, for so many groups of rows."""
    return COUNTER_WORDS * (2 * groups + 4)


def spaced(size: int) -> int:
    """Round bytes up to an odd number of lines, so that a column's rows use all cache sets."""
    return size and (-(-size // CACHE_LINE) | 1) * CACHE_LINE


def packed_bytes(depth: int, width: int, itemsize: int) -> int:
    panels, length = packed_shape(depth, width, itemsize)
    return panels * spaced(length * itemsize)


def key_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the integers that stand for values of a dtype while they are sorted."""
    return torch.int64 if dtype.itemsize == 8 else torch.int32


def sort_row_bytes(size: int, dtype: torch.dtype) -> int:
    """Return the room for so many keys, and for a vector past their end."""
    return spaced((size + target.CPU.vector_bytes // 4) * key_dtype(dtype).itemsize)


def staged_vectors(dtype: torch.dtype, size: int, steps: Any) -> Any:
    """Return the room that `staging` needs for a chunk of a sequence, or 0 if it takes none."""
    return steps * size + block_rows() if dtype.itemsize == 4 and size <= _MOST_STAGED else 0


def heads_of(weight: Value) -> int:
    return math.prod(weight.shape[:-2])


class MemoryMap:
    """The part of a kernel's memory that does not depend on the call.

    Attributes:
        sharing: Which part of a frame belongs to each thread of a team.
        tensors: The leaves that stand for the caller's tensors, in the order of the words.
        numbers: Likewise, the `number` leaves.
        widths: The bytes from one row of each buffer to the next.
        packed: Where each block of a weight is packed, in the part for all threads.
        partials: Where each block of a weight's gradient is summed, in a group's part.
    """

    def __init__(self, schedule: Schedule, packs: bool = True) -> None:
        self.packs = packs
        vector_bytes = target.CPU.vector_bytes
        self.sharing = share_features(schedule, SHARE_UNIT, vector_bytes) if packs else Sharing()
        passes = (
            [schedule, schedule.replay] if schedule.backward and schedule.replay else [schedule]
        )
        places = (item for own in passes for item in own.places.items())
        named = [value for value, place in places if place.buffer == value.name]
        summed = [value for value in schedule.places if value.op == "weight_grad"]
        ends = [leaf(end, c.attr, c) for c in schedule.carries for end in ("first", "last")]
        matrices = [product.weight for product in schedule.products()]
        matrices += (outer.target for outer in schedule.outers)
        self.tensors = list(dict.fromkeys([*ends, *named, *summed, *matrices]))
        scalars = (value for own in passes for nest in own.nests() for value in nest.values())
        self.numbers = list(dict.fromkeys(value for value in scalars if value.op == "number"))
        widths = {
            name: schedule.widths[name] for name in ("sums", "carry", "step", "chunk", "tape")
        }
        widths["local"] = max(own.widths["local"] for own in passes)
        widths["checkpoint"] = schedule.replay.widths["carry"] if schedule.replay else 0
        self.widths = {
            name: size * block_rows() if schedule.narrow else spaced(size)
            for name, size in widths.items()
        }
        if schedule.has_dense_tape and not schedule.narrow:
            self.widths["tape"] = widths["tape"] + -widths["tape"] % 8
        self._replays = len(passes) > 1
        self._sequences = [x for x in self.tensors if schedule.narrow and ROLES[x.op].axes == 2]

        self.packed, self.packed_bytes = dict[tuple[Value, Block], int](), 0
        for *_, weight, block in schedule.products() if packs else ():
            if (weight, block) not in self.packed:
                self.packed[weight, block] = self.packed_bytes
                size = packed_bytes(len(block.depth), len(block.width), weight.dtype.itemsize)
                self.packed_bytes += heads_of(weight) * size
        self.partials, self.partial_bytes = dict[tuple[Value, Block], int](), 0
        for gradient, block, *_ in schedule.outers:
            if (gradient, block) not in self.partials:
                self.partials[gradient, block] = self.partial_bytes
                row = spaced(len(block.columns) * gradient.dtype.itemsize)
                self.partial_bytes += heads_of(gradient) * len(block.rows) * row
        self._outers = schedule.outers
        self.argsorts = [value for own in passes for value in own.argsorts()]
        keys = ((v.args[0].shape[v.attr.axis], v.args[0].dtype) for v in self.argsorts)
        self._sorting_bytes = SORT_ROWS * max((sort_row_bytes(*own) for own in keys), default=0)

    def thread_bytes(self, rows: int, steps: int, band: int) -> int:
        """Return the size of a thread's own memory, for chunks of so many steps.

        It holds `local`, `sums` twice, a replay's carries and tape, and then a packed factor, a
        sort's keys or the stages of a narrow loop.
        """
        widths, frames = self.widths, rows * steps
        panels = (
            packed_bytes(max(frames, depth), len(block.columns), gradient.dtype.itemsize)
            for gradient, block, depth, *_ in self._outers
        )
        staged = sum(staged_vectors(x.dtype, x.size, steps) for x in self._sequences)
        size = widths["local"] + 2 * widths["sums"]
        size += max([*panels, self._sorting_bytes, staged * target.CPU.vector_bytes])
        if self._replays:
            size += band * (2 * widths["checkpoint"] + steps * widths["tape"])
        return spaced(size)

    def group_bytes(self, rows: int, frames: int) -> int:
        """Return the size of the partial gradients, of `carry` and `next`, `step` and `chunk`."""
        by_row = 2 * self.widths["carry"] + self.widths["step"]
        return spaced(self.partial_bytes + rows * by_row + frames * self.widths["chunk"])
