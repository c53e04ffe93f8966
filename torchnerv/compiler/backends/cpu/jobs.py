"""Writes the words that a kernel is launched with. `memory_map` describes their order."""

import struct
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from operator import add
from typing import NamedTuple

from torch import Tensor

from torchnerv.compiler.backends.cpu import pauses
from torchnerv.compiler.backends.cpu.memory_map import (
    TENSOR_WORDS,
    Header,
    MemoryMap,
    counter_words,
)
from torchnerv.compiler.backends.cpu.plan import Division, Plan
from torchnerv.compiler.ir.loop import ROLES

Strides = tuple[Sequence[int], ...]

ADDRESSES = 8 * len(Header._fields)
"""The place of the tensors' addresses in a job, in bytes."""

_CHANGING = Header._fields.index("milliseconds")  # from here on, each call writes the header


class _Template(NamedTuple):
    """What calls with the same division, length, direction and strides share.

    Attributes:
        words: A job that lacks its addresses and numbers.
        offsets: In reverse, the bytes from each tensor's start to its first step.
        sizes: The bytes of scratch memory for each thread and each group, and `scratch`: in all.
    """

    words: array
    offsets: list[int]
    sizes: tuple[int, int]
    scratch: int


class Jobs:
    """Makes the jobs of one kernel."""

    def __init__(self, memory_map: MemoryMap) -> None:
        self._map, count = memory_map, len(memory_map.tensors)
        self._template = lru_cache(maxsize=16)(self._new_template)
        self._numbers = [
            (leaf.attr, float if leaf.dtype.is_floating_point else int)
            for leaf in memory_map.numbers
        ]
        numbers = "".join("d" if kind is float else "q" for _, kind in self._numbers)
        self._write = struct.Struct(f"{len(Header._fields) - _CHANGING + count}q").pack_into
        self._write_numbers = struct.Struct(numbers).pack_into
        self._numbers_start = ADDRESSES + 8 * TENSOR_WORDS * count

    def _new_template(
        self, division: Division, steps: int, reverse: bool, strides: Strides
    ) -> _Template:
        memory_map, (groups, parts, _, rows, chunk, _, band) = self._map, division
        offsets, apart = list[int](), list[int]()
        for leaf, own in zip(memory_map.tensors, strides, strict=True):
            axes, itemsize = ROLES[leaf.op].axes, leaf.dtype.itemsize
            by_step = own[0] * itemsize if axes == 2 else 0
            offsets.append((steps - 1) * by_step)
            apart += -by_step if reverse else by_step, own[axes - 1] * itemsize if axes else 0
        unknown = len(Header._fields) - _CHANGING + len(offsets)
        rest = len(self._numbers) + counter_words(groups)
        words = array("q", [*division, steps, *[0] * unknown, *apart, *[0] * rest])
        of_thread = memory_map.thread_bytes(rows, chunk, band)
        of_group = memory_map.group_bytes(rows, rows * chunk)
        scratch = memory_map.packed_bytes + groups * (parts * of_thread + of_group)
        return _Template(words, offsets if reverse else [], (of_thread, of_group), scratch)

    def new(
        self,
        plan: Plan,
        addresses: Iterable[int],
        strides: Strides,
        numbers: Mapping[int, float],
        tape: int,
        allocate: Callable[[int], Tensor],
    ) -> tuple[array, Tensor]:
        """Return the job for tensors with those addresses and strides, and its scratch memory."""
        steps, _, _, reverse = plan.extent
        words, offsets, sizes, size = self._template(plan.division, steps, reverse, strides)
        job, scratch = words[:], allocate(size)
        if offsets:
            addresses = map(add, addresses, offsets)
        header = pauses.MILLISECONDS, *plan.addresses, *sizes, scratch.data_ptr(), tape
        self._write(job, 8 * _CHANGING, *header, *addresses)
        if self._numbers:
            values = [kind(numbers[k]) for k, kind in self._numbers]
            self._write_numbers(job, self._numbers_start, *values)
        return job, scratch
