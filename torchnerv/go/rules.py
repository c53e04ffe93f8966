"""Captures, ko and liberties, compiled: a collection of games has millions of positions.

A board is an int8 for each point: `BLACK`, `WHITE` or 0. The code here writes machine code, so
its branches are `when` and its loops are `loop`.
"""

from collections.abc import Iterator

import numpy as np

from torchnerv.compiler.backends.cpu.primitives.scalars import (
    Int,
    Variable,
    either,
    loop,
    select,
    smaller,
    when,
    while_loop,
)
from torchnerv.go.native import Integers, compiled, empty, full
from torchnerv.models.go_points import (
    AGE,
    CAPTURES,
    EMPTY,
    ILLEGAL,
    MOST_LIBERTIES,
    OTHER,
    OWN,
    POINTS,
    REMEMBERED,
    SIZE,
)

BLACK, WHITE = 1, -1
NOWHERE = -1  # a pass, no ko, or beyond the edge
MOVE, SET_UP = 0, 1

_KEPT = MOST_LIBERTIES + 1  # of a chain's liberties: a stone that joins it fills one


def around(steps: list[tuple[int, int]]) -> np.ndarray:
    """For each point, those that lie so many rows and columns away."""
    board = np.pad(np.arange(POINTS).reshape(SIZE, SIZE), 1, constant_values=NOWHERE)
    return np.stack([np.roll(board, step, (0, 1))[1:-1, 1:-1].ravel() for step in steps], 1)


NEIGHBOURS = around([(0, 1), (0, -1), (1, 0), (-1, 0)])


def _neighbours(point: Int) -> Iterator[Int]:
    column = point % SIZE
    sides = (
        (column > 0, -1),
        (column < SIZE - 1, 1),
        (point >= SIZE, -SIZE),
        (point < POINTS - SIZE, SIZE),
    )
    for exists, step in sides:
        with when(exists):
            yield point + step


def _chains(board: Integers) -> tuple[Integers, Integers, Integers]:
    """Each stone's chain, named by its first stone. By that name: some liberties, and how many."""
    chain, counts, liberties = full(POINTS, NOWHERE), full(POINTS, 0), empty(POINTS, _KEPT)
    waiting, counted_for = empty(POINTS), full(POINTS, NOWHERE)
    left = Variable(Int(0))
    for first in loop(POINTS):
        with when((board[first] != 0) & (chain[first] == NOWHERE)):
            chain[first], waiting[0], left.value = first, first, Int(1)
            for _ in while_loop(lambda: left.value > 0):
                left.value -= 1
                for near in _neighbours(waiting[left.value]):
                    with when((board[near] == board[first]) & (chain[near] == NOWHERE)):
                        chain[near], waiting[left.value] = first, near
                        left.value += 1
                    is_new = (counted_for[near] != first) & (counts[first] < _KEPT)
                    with when((board[near] == 0) & is_new):
                        counted_for[near], liberties[first, counts[first]] = first, near
                        counts[first] += 1
    return chain, liberties, counts


def _stones_of(name: Int, chain: Integers) -> Iterator[Int]:
    for stone in loop(name, POINTS):
        with when(chain[stone] == name):
            yield stone


def _play(board: Integers, colour: Int, point: Int) -> Int:
    """Put a stone on an empty point and capture. A suicide's chain goes. Returns the ko point."""
    board[point] = colour
    chain, _, counts = _chains(board)
    captured, last, friends = Variable(Int(0)), Variable(Int(NOWHERE)), Variable(Int(0))
    for near in _neighbours(point):
        with when(board[near] == colour):
            friends.value += 1
        with when(board[near] == -colour), when(counts[chain[near]] == 0):
            for stone in _stones_of(chain[near], chain):
                board[stone], last.value = 0, stone
                captured.value += 1
    surrounded = counts[chain[point]] == 0
    with when(surrounded & (captured.value == 0)):
        for stone in _stones_of(chain[point], chain):
            board[stone] = 0
    return select((captured.value == 1) & surrounded & (friends.value == 0), last.value, NOWHERE)


def _describe(board: Integers, colour: Int, ko: Int, latest: Integers, out: Integers) -> None:
    """Write the bytes of `go_points`. `latest` has the last moves, the newest first."""
    chain, liberties, counts = _chains(board)
    counted_for = full(POINTS, NOWHERE)

    def of_empty(point: Int) -> Int:
        counted_for[point], found, captures = point, Variable(Int(0)), Variable(Int(0))

        def count(liberty: Int) -> None:
            found.value += select(counted_for[liberty] != point, 1, 0)
            counted_for[liberty] = point

        for near in _neighbours(point):
            with when(board[near] == 0):
                count(near)
            with when(board[near] == colour):
                for i in loop(counts[chain[near]]):
                    count(liberties[chain[near], i])
            with when(board[near] == -colour), when(counts[chain[near]] == 1):
                count(near)  # a captured neighbour leaves a liberty
                captures.value = Int(CAPTURES)
        kind = EMPTY + smaller(found.value, MOST_LIBERTIES) + captures.value
        return select((found.value > 0) & (point != ko), kind, ILLEGAL)

    for point in loop(POINTS):
        with either(board[point] != 0) as (taken, free):
            with taken:
                kind = select(board[point] == colour, OWN, OTHER)
                out[point] = kind + smaller(counts[chain[point]], MOST_LIBERTIES)
            with free:
                out[point] = of_empty(point)
    for age in loop(smaller(latest.length, REMEMBERED)):
        with when(latest[age] != NOWHERE), when(out[latest[age]] % CAPTURES < AGE):
            out[latest[age]] += AGE * (age + 1)


def _replay(events: Integers, positions: Integers) -> Int:
    """Describe the position before each move that is no pass.

    An event is `MOVE` or `SET_UP`, a colour and a point. Returns the first event that moves onto a
    stone, or `NOWHERE`.
    """
    board, latest = full(POINTS, 0), full(REMEMBERED, NOWHERE)
    ko, banned, made, bad = (Variable(Int(start)) for start in (NOWHERE, 0, 0, NOWHERE))
    for number in loop(events.length):
        kind, colour, point = (events[number, field] for field in range(3))
        forbidden, ko.value = select(colour == banned.value, ko.value, NOWHERE), Int(NOWHERE)
        with when(kind == SET_UP):
            board[point] = colour
        with when((kind == MOVE) & (bad.value == NOWHERE)):
            with when(point != NOWHERE), either(board[point] != 0) as (taken, free):
                with taken:
                    bad.value = number
                with free:
                    _describe(board, colour, forbidden, latest, positions.row(made.value))
                    ko.value, banned.value = _play(board, colour, point), -colour
                    made.value += 1
            for age in reversed(range(REMEMBERED)):
                latest[age] = latest[age - 1] if age else point
    return bad.value


play, describe, replay = compiled(_play), compiled(_describe), compiled(_replay)
