"""Frames of a loop without products, whose rows need not keep in step with each other.

A thread takes a few rows, which are called a band, through a whole chunk of steps before it turns
to the next few. Their carries then stay in the first-level cache.

If the loop has a `Schedule.replay`, the forward pass writes no tape. It keeps only a checkpoint of
the carries before each chunk. From that, the backward pass makes the tape of one band and chunk at
a time, which never leaves the cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torchnerv.compiler.backends.cpu.frames import Array, Frame, Frames, Span
from torchnerv.compiler.backends.cpu.primitives.scalars import Int, Integer, larger, loop, smaller


class BandFrames(Frames):
    """Writes the loops over bands, and the replay of the forward pass."""

    @property
    def _band(self) -> Int:
        return self.job.band

    def bands(self, chunk: Span) -> Iterator[Span]:
        """Yield the chunk for each of this thread's bands."""
        job, band, self._chunk = self.job, self._band, chunk
        rows = self._starts.word(job.steps + 1)
        for first in loop(self.part * band, rows, job.parts * band):
            self._ranks = first, smaller(first + band, rows)
            yield chunk

    def steps(self, chunk: Span) -> Iterator[Span]:
        assert chunk.stop is not None
        for step in self._counted(chunk.first, chunk.stop):
            yield chunk._replace(first=step, stop=None)

    def _frame(self, step: Int, rank: Int) -> Frame:
        """Return a frame, whose number is its place on the tape."""
        if self.widths["checkpoint"]:
            number = (step - self._chunk.first) * self._band + rank - self._ranks[0]
        else:
            number = self._starts.word(step) + rank
        return Frame(step, rank, self._members.word(3 * rank), number, Int(0))

    def frames(self, span: Span) -> Iterator[Frame]:
        step, (first, stop) = span.first, self._ranks
        running = self._starts.word(step + 1) - self._starts.word(step)
        for rank in loop(first, smaller(stop, running)):
            yield self._frame(step, rank)

    def checkpoints(self, chunk: Span) -> Iterator[Frame]:
        """Yield a frame for each row of the band, at its first step in the chunk."""
        job = self.job
        before = (chunk.first // job.chunk * job.groups + self.group) * job.rows
        for rank in loop(*self._ranks):
            step = larger(chunk.first, self._members.word(3 * rank + 1))
            yield Frame(step, rank, self._members.word(3 * rank), before + rank, Int(0))

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Within it, the steps run forwards, on carries of their own."""
        kept, width = (self._buffers, self.widths), self.widths["checkpoint"]
        start = self._replayed_carries - self._ranks[0] * width
        self._buffers = self._buffers | {"carry": start, "next": start}
        self.widths = self.widths | {"carry": width, "next": width}
        self._backward, self._carry_rows = False, self.job.band
        yield
        self._buffers, self.widths = kept
        self._backward, self._carry_rows = True, self.job.rows

    def address(self, frame: Frame, array: Array, index: Integer) -> Int:
        if array.buffer != "checkpoint":
            return super().address(frame, array, index)
        start = self.job.tape + frame.number * self.widths["checkpoint"]
        return start + array.offset + array.dtype.itemsize * index
