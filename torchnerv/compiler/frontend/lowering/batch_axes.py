"""Finds where the tensors that a step is given have their rows.

Sizes only suggest a place. The lowering then proves that no row reads another, so a wrong guess
costs time and never a result.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from torchnerv.compiler.frontend.lowering.leaves import Batch
from torchnerv.compiler.frontend.lowering.rows import MixesRows
from torchnerv.compiler.ir.values import Shape

Places = tuple[Batch | None, ...]
"""Where each given tensor has its rows. One with None is shared by all rows."""

Result = TypeVar("Result")

_MOST_GUESSES = 12


def on_first_axes(shapes: Sequence[Shape], rows: int) -> Places:
    return tuple(Batch(0, 1, rows) if rows > 1 and own[:1] == (rows,) else None for own in shapes)


def _leading(shape: Shape) -> Shape:
    """Return the sizes of all axes but that of the features."""
    return shape[:-1] or shape


def _whole_axes(shape: Shape, rows: int) -> list[Batch]:
    return [Batch(axis, 1, rows) for axis, size in enumerate(shape) if size == rows]


def _sizes(shapes: Sequence[Shape]) -> list[int]:
    """Return the sizes that the batch may have, from the likeliest on."""
    firsts = dict.fromkeys(shape[0] for shape in shapes if shape)
    inner = (size for shape in shapes for size in shape[1:-1] if size > 1)
    covered = {n: sum(math.prod(own) for own in shapes if n in _leading(own)) for n in firsts}
    ranked = sorted(firsts, key=covered.__getitem__, reverse=True)
    return [*dict.fromkeys([*ranked[:1], *(n for n in ranked if n > 1), *inner])]


def _guesses(shapes: Sequence[Shape], made: Iterable[Shape]) -> Iterator[tuple[int, Places]]:
    """Yield sizes of the batch, each with the places that are taken for granted at first."""
    largest = sorted(range(len(shapes)), key=lambda k: math.prod(shapes[k]), reverse=True)

    def only(number: int, batch: Batch) -> tuple[int, Places]:
        return batch.size, tuple(batch if k == number else None for k in range(len(shapes)))

    for rows in (sizes := _sizes(shapes)) or [1]:
        yield rows, on_first_axes(shapes, rows)
        seed = next(k for k in largest if rows in _leading(shapes[k]))
        axes = _whole_axes(shapes[seed], rows)
        if (rows,) not in shapes:  # else the batch may well come last
            axes = [batch for batch in axes if batch.axis < len(shapes[seed]) - 1]
        yield from (only(seed, batch) for batch in axes)
    # An axis such as `B * beams` shows its factors where the step takes it apart.
    factors = dict.fromkeys(n for shape in made for n in shape[:-1] if n > 1 and n not in sizes)
    for rows in factors:
        for axis, size in enumerate(shapes[largest[0]][:-1]):
            if size % rows == 0:
                yield only(largest[0], Batch(axis, size // rows, rows))
                yield only(largest[0], Batch(axis, 1, rows))


def _completed(
    attempt: Callable[[int, Places], Result], shapes: Sequence[Shape], rows: int, places: Places
) -> tuple[Result, Places]:
    """Lower a step repeatedly, each time with rows for more of the tensors that need them."""
    while True:
        try:
            result = attempt(rows, places)
        except MixesRows as refusal:
            if not (more := {k: own for k, own in refusal.unless.items() if not places[k]}):
                raise
        else:
            # Each row would repeat the work on a batch that has never met the others.
            apart = (k for k, own in enumerate(shapes) if rows in own[:-1] and not places[k])
            if rows == 1 or (first := next(apart, None)) is None:
                return result, places
            more = {first: _whole_axes(shapes[first], rows)[0]}
        places = tuple(more.get(k, own) for k, own in enumerate(places))


def with_rows_found(
    attempt: Callable[[int, Places], Result],
    shapes: Sequence[Shape],
    carries: int,
    made: Iterable[Shape],
) -> Result:
    """Return the first `attempt(rows, places)` that does not mix rows, or raise `MixesRows`.

    Args:
        shapes: Of the given tensors, of which the first are so many `carries`.
        made: Of the tensors that the step makes.
    """
    refusals, tried = list[MixesRows](), set[tuple[int, Places]]()
    for rows, guess in islice(_guesses(shapes, made), _MOST_GUESSES):
        if (rows, guess) in tried or (rows > 1 and not any(guess)):
            continue
        try:
            result, places = _completed(attempt, shapes, rows, guess)
        except MixesRows as refusal:
            refusals.append(refusal)
            tried.add((rows, guess))
            continue
        counts = [math.prod(shape) for shape in shapes[:carries]]
        shared = sum(count for count, own in zip(counts, places, strict=False) if not own)
        if not refusals or 2 * shared <= sum(counts):  # else they are the rows of a side issue
            return result
    raise refusals[0]
