"""One thread's way through a call's chunks, steps and frames, and the memory that it uses there."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from torchnerv.compiler.backends.cpu.elementwise import Elementwise
from torchnerv.compiler.backends.cpu.memory_map import (
    COUNTER_WORDS,
    SHARE_UNIT,
    TENSOR_WORDS,
    Header,
    counter_words,
)
from torchnerv.compiler.backends.cpu.pauses import Pauses
from torchnerv.compiler.backends.cpu.primitives import sync, target
from torchnerv.compiler.backends.cpu.primitives.scalars import (
    Int,
    Integer,
    builder,
    clear_bytes,
    loop,
    prefetch,
    smaller,
    when,
)
from torchnerv.compiler.backends.cpu.primitives.vectors import Vector, load_masked


class Array(NamedTuple):
    """A value in memory: in one of the kernel's buffers, or in the caller's tensor of a number.

    Attributes:
        has_steps, has_rows: Whether such a tensor has a part for each step, and for each row.
        size: The number of elements in that part.
    """

    buffer: str | int
    offset: int
    dtype: torch.dtype
    has_steps: bool = False
    has_rows: bool = True
    size: int = 0


class Span(NamedTuple):
    """The steps from `first` to `stop`, of which this thread does one of some parts."""

    first: Int
    stop: Int | None  # None for a single step
    chunk: Int  # the number of the first frame of the chunk
    parts: Int
    counter: Int  # of the barrier that those threads share


class Frame(NamedTuple):
    step: Int
    rank: Int  # of its row in the group
    row: Int  # in the batch
    number: Int  # among the group's frames
    chunk: Int


class Frames:
    """Writes a kernel's loops over time and rows, its barriers, and its loads and stores.

    Attributes:
        job: The `Header`, whose fields are values of the kernel.
    """

    def __init__(self, elements: Elementwise, words: Int) -> None:
        self.elements, self._words = elements, words
        self.job = Header(*map(words.word, range(len(Header._fields))))

    def begin(
        self, backward: bool, tensors: int, numbers: int, packed: int, partials: int, **widths: int
    ) -> None:
        """Find this thread's number and its memory, given the sizes of a `MemoryMap`."""
        job, self._backward, self.widths = self.job, backward, widths | {"next": widths["carry"]}
        first = len(Header._fields)
        self._tensors = [
            [self._words.word(first + at) for at in (k, tensors + 2 * k, tensors + 2 * k + 1)]
            for k in range(tensors)
        ]
        first += TENSOR_WORDS * tensors
        self._numbers = [self._words.word(first + k) for k in range(numbers)]
        self._counters = self._words + 8 * (first + numbers)
        self.threads = job.groups * job.parts
        # No counter needs to be zeroed between two runs of one job.
        self.thread = sync.take_number(self._counter(0)) % self.threads
        self.group, self.part = self.thread // job.parts, self.thread % job.parts
        self._starts = self.group * (job.steps + 3) * 8 + job.starts
        self._members = self.group * job.rows * 24 + job.members

        self.of_threads = job.scratch + packed
        self.of_groups = self.of_threads + self.threads * job.thread_bytes
        local = self.of_threads + self.thread * job.thread_bytes
        self.partials = self.of_groups + self.group * job.group_bytes
        carry = self.partials + partials
        step = carry + 2 * widths["carry"] * job.rows
        self._buffers = {"local": local, "sums": local + widths["local"], "carry": carry}
        self._buffers |= {"next": carry, "step": step, "chunk": step + widths["step"] * job.rows}
        # Threads that share a frame and read each other's values use the first one's `local`.
        self._buffers["common"], self.widths["common"] = local - self.part * job.thread_bytes, 0
        self._buffers["tape"] = self._starts.word(job.steps + 2) * widths["tape"] + job.tape
        self.panels, self._carry_rows = self._buffers["sums"] + 2 * widths["sums"], job.rows
        if backward and widths["checkpoint"]:
            self._replayed_carries = self.panels
            self._buffers["tape"] = self.panels + 2 * widths["checkpoint"] * job.band
            self.panels = self._buffers["tape"] + widths["tape"] * job.band * job.chunk

        end = self._counters + 8 * counter_words(job.groups)
        self._pauses = Pauses(end, self._counter(2 * self.group + 2) + 8, self.part == 0)
        with self._pauses.at_start():
            clear_bytes(self._buffers["sums"], 2 * widths["sums"])
            with when(self.part == 0):
                clear_bytes(self.partials, partials)

    def at_start(self) -> AbstractContextManager[Any]:
        return self._pauses.at_start()

    def at_end(self) -> AbstractContextManager[Any]:
        return self._pauses.at_end()

    def _counter(self, number: Integer) -> Int:
        return self._counters + 8 * COUNTER_WORDS * (number + 1)

    def barrier(self, span: Span | None = None) -> None:
        """Wait for the other threads of a span, or for all."""
        threads, counter = (span.parts, span.counter) if span else (self.threads, self._counter(1))
        self._meet(threads, counter)

    def _meet(self, threads: Int, counter: Int) -> None:
        with when(threads > 1):
            sync.barrier(counter, threads)

    def _counted(self, start: Int, stop: Integer) -> Iterator[Int]:
        """Count from `start` to `stop`, or the other way in the backward pass."""
        for counter in loop(start, stop):
            yield start + stop - 1 - counter if self._backward else counter

    def chunks(self) -> Iterator[Span]:
        job, counter = self.job, self._counter(2 * self.group + 2)
        count, parts = (job.steps + job.chunk - 1) // job.chunk, job.parts
        timing = job.stretch, job.milliseconds
        for done in self._pauses.chunks(count, *timing, partial(self._meet, parts, counter)):
            first = (count - 1 - done if self._backward else done) * job.chunk
            stop = smaller(first + job.chunk, job.steps)
            yield Span(first, stop, self._starts.word(first), parts, counter)

    def steps(self, chunk: Span) -> Iterator[Span]:
        assert chunk.stop is not None
        parts, counter = self.job.loop_parts, self._counter(2 * self.group + 3)
        with when(self.part < parts):
            for step in self._counted(chunk.first, chunk.stop):
                yield Span(step, None, chunk.chunk, parts, counter)

    def first_frame(self, span: Span) -> tuple[Frame, Int]:
        """Return the frame from which a span's rows lie in the buffers, and their number."""
        start = self._starts.word(span.first)
        stop = span.first + 1 if span.stop is None else span.stop
        frame = Frame(span.first, Int(0), Int(0), start, span.chunk)
        return frame, self._starts.word(stop) - start

    def frames(self, span: Span) -> Iterator[Frame]:
        """Yield this thread's frames. In the loop, a row always goes to the same thread."""
        for step in [span.first] if span.stop is None else loop(span.first, span.stop):
            start = self._starts.word(step)
            first = self.part if span.stop is None else (self.part + start) % span.parts
            for rank in loop(first, self._starts.word(step + 1) - start, span.parts):
                yield Frame(step, rank, self._members.word(3 * rank), start + rank, span.chunk)

    def all_frames(self, step: Span) -> Iterator[Frame]:
        """Yield each frame of a step, for threads that each have their `own_features` of it."""
        start = self._starts.word(step.first)
        for rank in loop(self._starts.word(step.first + 1) - start):
            yield Frame(step.first, rank, self._members.word(3 * rank), start + rank, step.chunk)

    def own_features(self, step: Span, size: int, lanes: int, width: int = 0) -> Iterator[Int]:
        """Yield the index of this thread's vectors among `size` features, in blocks so wide."""
        units = (width or size) // SHARE_UNIT
        first, stop = (units * (self.part + k) // step.parts * SHARE_UNIT for k in (0, 1))
        for block in loop(0, size, width) if width else [0]:
            yield from self.elements.between(first + block, stop + block, lanes)

    def by_first_thread(self) -> AbstractContextManager[Any]:
        return when(self.part == 0)

    def rows(self, end: str) -> Iterator[Frame]:
        """Yield a frame for each row, whose `carry` is the `"first"` or the `"last"` one."""
        for rank in loop(self.part, self._starts.word(self.job.steps + 1), self.job.parts):
            step = self._members.word(3 * rank + 1 + ((end == "last") != self._backward))
            row = self._members.word(3 * rank)
            yield Frame(step + self._backward, rank, row, Int(0), Int(0))

    def tensor_address(self, array: Array) -> Int:
        return self._tensors[int(array.buffer)][0]

    def address(self, frame: Frame, array: Array, index: Integer) -> Int:
        buffer, at = array.buffer, array.offset + array.dtype.itemsize * index
        if isinstance(buffer, int):
            start, by_step, by_row = self._tensors[buffer]
            return start + frame.step * by_step + frame.row * by_row + at
        row = frame.rank
        if buffer in ("carry", "next"):
            row += ((frame.step + (buffer == "next")) & 1) * self._carry_rows
        elif buffer in ("chunk", "tape"):
            row = frame.number - frame.chunk if buffer == "chunk" else frame.number
        elif buffer != "step":
            row = Int(0)
        return self._buffers[buffer] + row * self.widths[buffer] + at

    def row_bytes(self, array: Array) -> Int:
        return self._tensors[int(array.buffer)][2]

    def load(
        self,
        frame: Frame,
        array: Array,
        index: Integer,
        offset: Vector | None = None,
        shared: bool = False,
    ) -> Vector:
        """Read elements, each `offset` further on. That may be `shared` by all lanes."""
        elements, address, dtype = self.elements, self.address(frame, array, index), array.dtype
        if offset is None:
            self._fetch_ahead(frame, array, address)
            return elements.read(address, dtype)
        if shared:
            return elements.read(address + Int(offset[0]) * dtype.itemsize, dtype)
        addresses = elements.addresses(address, offset, dtype.itemsize)
        return load_masked(addresses, dtype, elements.valid_lanes())

    def store(self, frame: Frame, array: Array, index: Integer, x: Vector) -> None:
        address = self.address(frame, array, index)
        self._fetch_ahead(frame, array, address)
        self.elements.write(address, x)

    def _fetch_ahead(self, frame: Frame, array: Array, address: Int) -> None:
        """Start to fetch what the same access will need at the next step.

        A step's part of a sequence is too short for the processor to do that by itself.
        """
        if address.stride != array.dtype.itemsize:
            return
        if array.has_steps:
            apart = self._tensors[int(array.buffer)][1]
        elif array.buffer == "tape" and not self.widths["checkpoint"]:
            apart = self.job.rows * self.widths["tape"]
        else:
            return
        prefetch(address - apart if self._backward else address + apart, locality=2)

    def add_to(
        self,
        frame: Frame,
        array: Array,
        index: Integer,
        x: Vector,
        offset: Vector | None = None,
        shared: bool = False,
    ) -> None:
        elements, address = self.elements, self.address(frame, array, index)
        if offset is None:
            elements.add_at(address, x)
        elif shared and address.stride:
            elements.add_at(address + Int(offset[0]) * x.dtype.itemsize, x)
        else:
            elements.add_in_turn(elements.addresses(address, offset, x.dtype.itemsize), x)

    def copy(self, frame: Frame, to: Array, source: Array, size: int) -> None:
        for j in self.whole_vectors(size, to.dtype):
            self.store(frame, to, j, self.load(frame, source, j))

    def number(self, number: int, dtype: torch.dtype) -> Vector:
        """Return one of the call's numbers. It is converted where it is read, outside all loops."""
        value, kind = self._numbers[number].value, torch.int64
        with builder().goto_block(value.parent):
            if dtype.is_floating_point:
                value, kind = builder().bitcast(value, ir.DoubleType()), torch.float64
            return self.elements.splat(value, kind).to(dtype)

    def whole_vectors(self, size: int, dtype: torch.dtype) -> Iterator[Int]:
        return self.elements.vectors(size, target.CPU.vector_bytes // max(dtype.itemsize, 4))

    def bank(self, sums: Array, size: int) -> None:
        """Move a chunk's sums to those of the earlier ones. One running sum would lose digits."""
        for j in self.whole_vectors(size, sums.dtype):
            address = self._buffers["sums"] + sums.offset + j * sums.dtype.itemsize
            self.elements.add_at(
                address + self.widths["sums"], self.elements.read(address, sums.dtype)
            )
            self.elements.write(address, self.elements.constant(0, sums.dtype))

    def add_up(
        self, total: Int, terms: Int, count: Int, apart: Integer, like: Array, size: int
    ) -> None:
        """Add `count` rows of `size` elements, which lie so many bytes `apart`, to one row."""
        for k in loop(count):
            for j in self.whole_vectors(size, like.dtype):
                at = j * like.dtype.itemsize
                self.elements.add_at(
                    total + at, self.elements.read(terms + k * apart + at, like.dtype)
                )

    def collect_sums(self, gradient: Array, sums: Array, size: int) -> None:
        """Add all threads' sums to a weight's gradient."""
        banked = self.of_threads + self.widths["local"] + self.widths["sums"] + sums.offset
        with when(self.thread == 0):
            start = self.tensor_address(gradient)
            self.add_up(start, banked, self.threads, self.job.thread_bytes, sums, size)
