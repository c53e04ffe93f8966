"""Finds the carries that only slide, and keeps each in a ring, where a frame moves no old entry.

A ring has time as its first axis, and room for the carry and for what one frame adds to it. Those
two, joined, are its *line*. The line is a `concat` whose memory is the ring, so it costs only the
writing of the new entries, and each window that the step cuts from it is a view.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from torchnerv.compiler.backends.c.selections import picked_first
from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.values import MOVES, Value, concat, inverse_order, make, resized, rewrite
from torchnerv.compiler.ir.verifier import verified

_FEWEST_TURNS = 4  # frames that an entry stays for. A shorter carry is as quickly copied.
_MOST_PIECES, _MOST_CHANGES = 256, 8

Starts = dict[Value, Tensor]
"""The first value of each carry."""


class Ring(NamedTuple):
    """A carry with its `line`, in which it begins at the element `offset`.

    Attributes:
        advance: By how many elements the line's start moves on in the ring after each frame.
    """

    line: Value
    offset: int
    advance: int


def _span(piece: Value, axis: int) -> tuple[Value, int, int]:
    """Return of which value a piece is a part along an axis, with its start and its stop."""
    if piece.op == "slice" and piece.attr[0] == axis:
        return piece.args[0], piece.attr[1], piece.attr[1] + piece.shape[axis]
    return piece, 0, piece.shape[axis]


def _joined(pieces: Sequence[Value], axis: int) -> Value:
    """Return a `concat`, in which the neighbouring slices of one value have become one."""
    whole, merged = concat(pieces, axis), list[Value]()
    for piece in whole.args if (whole.op, whole.attr) == ("concat", axis) else [whole]:
        source, start, stop = _span(piece, axis)
        if merged and (last := _span(merged[-1], axis))[0] is source and last[2] == start:
            merged[-1] = source.slice(axis, last[1], stop)
        else:
            merged.append(piece)
    return concat(merged, axis)


def _is_of_a_carry(value: Value) -> bool:
    return value.op == "carry" or (value.op in MOVES and _is_of_a_carry(value.args[0]))


def _simplified(value: Value, args: tuple[Value, ...]) -> Value | None:
    """Rebuild a move, so that it cancels against the one before it."""
    if value.op == "slice":
        (axis, start), (source,) = value.attr, args
        stop = start + value.shape[axis]
        is_in_pieces = source.op == "concat" and all(map(_is_of_a_carry, source.args))
        if is_in_pieces and source.attr != axis:
            return _joined([part.slice(axis, start, stop) for part in source.args], source.attr)
        return source.slice(axis, start, stop)
    if value.op == "reshape":
        return args[0].reshape(value.shape)
    if value.op == "transpose":
        return args[0].transpose(value.attr)
    return _joined(args, value.attr) if value.op == "concat" else None


def _stretches(carry: Value, after: Value) -> Iterator[tuple[int, int, int]]:
    """Yield the start, stop and shift of each stretch of a carry that slides within itself."""
    if after.op != "concat":
        return
    borders = [*accumulate((piece.shape[after.attr] for piece in after.args), initial=0)]
    for at, piece in after.pieces():
        source, start, stop = _span(piece, after.attr)
        first, last = min(at, start), max(at + stop - start, stop)
        is_long = last - first >= _FEWEST_TURNS * abs(start - at) > 0
        if source is carry and is_long and first in borders and last in borders:
            yield first, last, start - at


def _shift(carry: Value, after: Value) -> int:
    """Return by how many entries a whole carry slides towards its start at each frame, or 0."""
    whole = (own for own in _stretches(carry, after) if own[:2] == (0, carry.shape[after.attr]))
    return next(whole, (0, 0, 0))[2]


def _recarried(loop: Loop, starts: Starts, carry: Value) -> tuple[Loop, Starts] | None:
    """Replace a carry by what its next value is a move of, or by the pieces of that."""
    after, first = loop.carries[carry], starts[carry]
    if after.op == "reshape":
        parts, firsts = [after.args[0]], [first.reshape(after.args[0].shape)]
    elif after.op == "transpose":
        parts, firsts = [after.args[0]], [first.permute(inverse_order(after.attr))]
    elif after.op == "concat" and len(after.args) <= _MOST_PIECES:
        cuts = {end for own in _stretches(carry, after) for end in own[:2]}
        cuts = cuts or {at for at, _ in after.pieces()}
        spans = [*pairwise(sorted({0, *cuts, after.shape[after.attr]}))]
        parts = [after.slice(after.attr, *span) for span in spans]
        firsts = [first.narrow(after.attr, start, stop - start) for start, stop in spans]
    else:
        return None
    number = 1 + max(own.attr for own in starts)
    leaves = [make("carry", (), x.shape, x.dtype, number + k) for k, x in enumerate(parts)]
    carries = {own: value for own, value in loop.carries.items() if own is not carry}
    changed = Loop(carries | dict(zip(leaves, parts, strict=True)), loop.results)
    new = dict(zip(leaves, firsts, strict=True))
    return changed.rewritten({carry: after.with_args(leaves)}, _simplified), new


def _uncovered(
    loop: Loop, starts: Starts, carry: Value, changes: int
) -> tuple[Loop, Starts] | None:
    """Return the loop in which the parts of a carry that slide are carries, if it has any."""
    if _shift(carry, loop.carries[carry]):
        return loop, starts
    if not changes or (changed := _recarried(loop, starts, carry)) is None:
        return None
    (loop, new), has_ring = changed, False
    starts = starts | new
    for own in new:
        if found := _uncovered(loop, starts, own, changes - 1):
            (loop, starts), has_ring = found, True
    return (loop, starts) if has_ring else None


def _slice_of(line: Value, start: int, stop: int) -> Value:
    """Return a view of a line, which `Value.slice` would take apart."""
    shape = resized(line.shape, 0, stop - start)
    return line if shape == line.shape else make("slice", (line,), shape, line.dtype, (0, start))


def _in_a_ring(loop: Loop, carry: Value, shift: int, axis: int, pieces: Sequence[Value]) -> Loop:
    """Return the loop with time first in a carry, to which each frame adds those pieces."""
    order = [axis, *(own for own in range(len(carry.shape)) if own != axis)]
    past = make("carry", (), carry.transpose(order).shape, carry.dtype, carry.attr)
    known = rewrite(pieces, {carry: past.transpose(inverse_order(order))})
    given = [carry, *pieces] if shift > 0 else [*pieces, carry]
    shape = resized(past.shape, 0, past.shape[0] + abs(shift))
    parts = [past if own is carry else known[own].transpose(order) for own in given]
    line = make("concat", parts, shape, carry.dtype, 0)
    places = [*zip(given, accumulate((own.shape[axis] for own in given), initial=0), strict=False)]

    def start_of(piece: Value) -> int | None:
        source, start, stop = _span(piece, axis)
        for own, at in places:
            other, first, last = _span(own, axis)
            if other is source and first <= start and stop <= last:
                return at + start - first
        return None

    def as_view(value: Value, _: tuple[Value, ...]) -> Value | None:
        if (value.op, value.attr) != ("concat", axis) or (start := start_of(value.args[0])) is None:
            return None
        if any(start_of(piece) != start + at for at, piece in value.pieces()):
            return None
        return _slice_of(line, start, start + value.shape[axis]).transpose(inverse_order(order))

    new = loop.rewritten(known, as_view)
    carries = {own: value for own, value in new.carries.items() if own is not carry}
    after = _slice_of(line, max(shift, 0), max(shift, 0) + past.shape[0])
    return Loop(carries | {past: after}, new.results)


@verified
def with_rings(loop: Loop, first: Mapping[Value, Tensor]) -> tuple[Loop, Starts, dict[Value, Ring]]:
    """Return the loop with its rings, the first value of each new carry, and the rings by those."""
    loop, starts = loop.rewritten({}, _simplified), {own: first[own] for own in loop.carries}
    for carry in [*loop.carries]:
        loop, starts = _uncovered(loop, starts, carry, _MOST_CHANGES) or (loop, starts)
    pasts = {(own, after.attr) for own, after in loop.carries.items() if _shift(own, after)}
    loop, shifts = picked_first(loop, pasts) if pasts else loop, dict[int, int]()
    tensors = {own.attr: starts[own] for own in loop.carries}
    for carry in [*loop.carries]:
        # An earlier ring may have taken this one's next value as a view of its own line.
        shifts[carry.attr] = shift = _shift(carry, after := loop.carries[carry])
        if shift:
            pieces = after.args[1:] if shift > 0 else after.args[:-1]
            loop = _in_a_ring(loop, carry, shift, after.attr, pieces)
            tensors[carry.attr] = tensors[carry.attr].movedim(after.attr, 0)
    rings = {}
    for carry, after in loop.carries.items():
        if elements := shifts[carry.attr] * (carry.size // max(carry.shape[:1], default=1)):
            (line,) = after.args
            rings[carry] = Ring(line, max(-elements, 0), elements % line.size)
    return loop, {own: tensors[own.attr] for own in loop.carries}, rings
