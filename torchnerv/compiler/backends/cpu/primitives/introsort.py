"""Musser's introsort and introselect, and selection by a heap, on integer keys with positions.

None of them is stable. On Linux, torch's `sort` and `topk` use those of GNU's C++ library. These
make the same choice of pivots, heap children and thresholds, and so leave equal keys in the same
order. Changing any such choice changes that order.
"""

from operator import or_

import torch
from llvmlite import ir

from torchnerv.compiler.backends.cpu.primitives.scalars import (
    I64,
    Bool,
    Int,
    Integer,
    Variable,
    builder,
    call,
    either,
    larger,
    loop,
    select,
    smaller,
    stack_slot,
    when,
    while_loop,
)
from torchnerv.compiler.backends.cpu.primitives.vectors import fold
from torchnerv.compiler.backends.cpu.primitives.views import View

_SHORT_SORT, _SHORT_SELECTION = 16, 3  # the longest ranges that are left to insertion
_DEEPEST = 128  # twice the bits of a size


def _depth_limit(size: Int) -> Int:
    """Return after how many partitions a heap takes over: twice the logarithm, rounded down."""
    zeros = call("llvm.ctlz.i64", I64, larger(size, 1).value, ir.IntType(1)(0))
    return 2 * (63 - Int(zeros))


class Entries:
    """Keys and their positions, which move together. Each range runs from `first` to `stop`.

    The row of keys must have room for one vector past its end.
    """

    def __init__(self, keys: View, positions: View) -> None:
        self._keys, self._positions = keys, positions

    def _key(self, at: Int) -> Int:
        return self._keys[at].item()

    def _entry(self, at: Int) -> tuple[Int, Int]:
        return self._key(at), self._positions[at].item()

    def _put(self, at: Int, entry: tuple[Int, Int]) -> None:
        self._keys[at], self._positions[at] = entry

    def _swap(self, a: Int, b: Int) -> None:
        of_a, of_b = self._entry(a), self._entry(b)
        self._put(a, of_b)
        self._put(b, of_a)

    def _sort_by_insertion(self, first: Int, stop: Int) -> None:
        for at in loop(first + 1, stop):
            self._insert(first, at)

    def _insert(self, first: Int, at: Int) -> None:
        entry, hole = self._entry(at), Variable(at)
        for _ in while_loop(
            lambda: (hole.value > first) & (entry[0] < self._key(larger(hole.value - 1, first)))
        ):
            self._put(hole.value, self._entry(hole.value - 1))
            hole.value -= 1
        self._put(hole.value, entry)

    def _sift_down(self, first: Int, size: Int, start: Int) -> None:
        """Move one entry of a heap, whose root is its largest, below all that are not smaller."""
        entry, hole, child = self._entry(first + start), Variable(start), Variable(start)

        def has_child_to_raise() -> Bool:
            left = 2 * hole.value + 1
            a, b = (smaller(own, size - 1) for own in (left, left + 1))
            child.value = select(self._key(first + b) < self._key(first + a), a, b)
            return (left < size) & (self._key(first + child.value) >= entry[0])

        for _ in while_loop(has_child_to_raise):
            self._put(first + hole.value, self._entry(first + child.value))
            hole.value = child.value
        self._put(first + hole.value, entry)

    def _select_by_heap(self, first: Int, middle: Int, stop: Int) -> None:
        """Gather the smallest entries before `middle`, as a heap."""
        size, keys = middle - first, self._keys
        for done in loop(size >> 1):
            self._sift_down(first, size, (size >> 1) - 1 - done)
        for start in loop(middle, stop, keys.lanes):
            with when(Bool(fold(keys.load(start) < keys[first].splat(), or_)), likely=False):
                for at in loop(start, smaller(start + keys.lanes, stop)):
                    with when(self._key(at) < self._key(first)):
                        self._swap(first, at)
                        self._sift_down(first, size, Int(0))

    def sort_by_heap(self, first: Int, middle: Int, stop: Int) -> None:
        """Put the smallest entries before `middle`, in order."""
        self._select_by_heap(first, middle, stop)
        for done in loop(1, middle - first):
            self._swap(first, middle - done)
            self._sift_down(first, middle - done - first, Int(0))

    def _partition(self, first: Int, stop: Int) -> Int:
        """Return a cut with no larger key before it than after it, by Hoare's two scans."""
        a, b, c = first + 1, first + (stop - first >> 1), stop - 1
        x, y, z = map(self._key, (a, b, c))
        if_rising = select(y < z, b, select(x < z, c, a))
        self._swap(first, select(x < y, if_rising, select(x < z, a, select(y < z, c, b))))
        pivot, low, high = self._key(first), Variable(first), Variable(stop)

        def finds_a_pair() -> Bool:
            low.value, high.value = low.value + 1, high.value - 1
            for _ in while_loop(lambda: self._key(low.value) < pivot):
                low.value += 1
            for _ in while_loop(lambda: pivot < self._key(high.value)):
                high.value -= 1
            return low.value < high.value

        for _ in while_loop(finds_a_pair):
            self._swap(low.value, high.value)
        return low.value

    def select(self, last: Int, size: Int) -> None:
        """Put at `last` the entry that belongs there in order, with no larger key before it."""
        first, stop, depth = Variable(Int(0)), Variable(size), Variable(_depth_limit(size))

        def is_long() -> Bool:
            return stop.value - first.value > _SHORT_SELECTION

        for _ in while_loop(lambda: is_long() & (depth.value > 0)):
            cut = self._partition(first.value, stop.value)
            first.value = select(cut <= last, cut, first.value)
            stop.value = select(cut <= last, stop.value, cut)
            depth.value -= 1
        with either(is_long()) as (too_deep, short):
            with too_deep:
                self._select_by_heap(first.value, last + 1, stop.value)
                self._swap(first.value, last)
            with short:
                self._sort_by_insertion(first.value, stop.value)

    def sort(self, size: Int) -> None:
        """Sort the first so many entries."""
        memory = Int(builder().ptrtoint(stack_slot(I64, 3 * _DEEPEST), I64))
        stack, waiting = View(memory, torch.int64, (_DEEPEST, 3), (24, 8)), Variable(Int(0))

        def push(*fields: Integer) -> None:
            for k, field in enumerate(fields):
                stack[waiting.value, k] = field
            waiting.value += 1

        push(0, size, _depth_limit(size))
        for _ in while_loop(lambda: waiting.value > 0):
            waiting.value -= 1
            first, stop, depth = (stack[waiting.value, k].item() for k in range(3))
            with either(stop - first > _SHORT_SORT) as (long, short):
                with long, either(depth > 0) as (divisible, too_deep):
                    with divisible:
                        push(cut := self._partition(first, stop), stop, depth - 1)
                        push(first, cut, depth - 1)
                    with too_deep:
                        self.sort_by_heap(first, stop, stop)
                with short:
                    self._sort_by_insertion(first, stop)
