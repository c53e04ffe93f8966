"""Captures, ko and liberties, compiled: a collection of games has millions of positions.

A board is an int8 for each point: `BLACK`, `WHITE` or 0.
"""

import hashlib
from pathlib import Path

import numpy as np

from torchnerv.compiler.backends.cpu.primitives.numba_cache import cached_njit
from torchnerv.models import go_points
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

_SOURCES = b"".join(Path(file).read_bytes() for file in (__file__, go_points.__file__))
_compiled = cached_njit(hashlib.sha256(_SOURCES).hexdigest()[:16])


@_compiled
def _chains(board: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each stone's chain, named by its first stone. By that name: some liberties, and how many."""
    chain, counts = np.full(POINTS, NOWHERE), np.zeros(POINTS, np.int64)
    liberties = np.empty((POINTS, _KEPT), np.int64)
    waiting, counted_for = np.empty(POINTS, np.int64), np.full(POINTS, NOWHERE)
    for first in range(POINTS):
        if not board[first] or chain[first] != NOWHERE:
            continue
        chain[first], waiting[0], left = first, first, 1
        while left:
            left -= 1
            stone = waiting[left]
            for side in range(4):
                near = NEIGHBOURS[stone, side]
                if near == NOWHERE:
                    continue
                if board[near] == board[first] and chain[near] == NOWHERE:
                    chain[near], waiting[left], left = first, near, left + 1
                elif not board[near] and counted_for[near] != first and counts[first] < _KEPT:
                    counted_for[near], liberties[first, counts[first]] = first, near
                    counts[first] += 1
    return chain, liberties, counts


@_compiled
def play(board: np.ndarray, colour: int, point: int) -> int:
    """Put a stone on an empty point and capture. A suicide's chain goes. Returns the ko point."""
    board[point] = colour
    chain, _, counts = _chains(board)
    captured, last, friends = 0, NOWHERE, 0
    for side in range(4):
        near = NEIGHBOURS[point, side]
        if near == NOWHERE:
            continue
        friends += board[near] == colour
        if board[near] == -colour and not counts[chain[near]]:
            for stone in range(POINTS):
                if chain[stone] == chain[near]:
                    board[stone], captured, last = 0, captured + 1, stone
    surrounded = not counts[chain[point]]
    for stone in range(POINTS if surrounded and not captured else 0):
        if chain[stone] == chain[point]:
            board[stone] = 0
    return last if captured == 1 and surrounded and not friends else NOWHERE


@_compiled
def describe(board: np.ndarray, colour: int, ko: int, latest: np.ndarray, out: np.ndarray) -> None:
    """Write the bytes of `go_points`. `latest` has the last moves, the newest first."""
    chain, liberties, counts = _chains(board)
    counted_for = np.full(POINTS, NOWHERE)
    for point in range(POINTS):
        if board[point]:
            kind = OWN if board[point] == colour else OTHER
            out[point] = kind + min(counts[chain[point]], MOST_LIBERTIES)
            continue
        counted_for[point], found, captures = point, 0, 0
        for side in range(4):
            near = NEIGHBOURS[point, side]
            if near == NOWHERE:
                continue
            if board[near] == colour:
                for i in range(counts[chain[near]]):
                    liberty = liberties[chain[near], i]
                    found, counted_for[liberty] = found + (counted_for[liberty] != point), point
            elif not board[near] or counts[chain[near]] == 1:  # a captured neighbour leaves one
                found, counted_for[near] = found + (counted_for[near] != point), point
                captures |= CAPTURES * (board[near] != 0)
        legal = found > 0 and point != ko
        out[point] = EMPTY + min(found, MOST_LIBERTIES) + captures if legal else ILLEGAL
    for age in range(min(len(latest), REMEMBERED)):
        if latest[age] != NOWHERE and out[latest[age]] % CAPTURES < AGE:
            out[latest[age]] += AGE * (age + 1)


@_compiled
def replay(events: np.ndarray, positions: np.ndarray) -> int:
    """Describe the position before each move that is no pass.

    An event is `MOVE` or `SET_UP`, a colour and a point. Returns the first event that moves onto a
    stone, or `NOWHERE`.
    """
    board, latest = np.zeros(POINTS, np.int8), np.full(REMEMBERED, NOWHERE)
    ko, banned, made = NOWHERE, 0, 0
    for number in range(len(events)):
        kind, colour, point = events[number]
        if kind == SET_UP:
            board[point], ko = colour, NOWHERE
            continue
        if point == NOWHERE:
            ko = NOWHERE
        elif board[point]:
            return number
        else:
            describe(board, colour, ko if colour == banned else NOWHERE, latest, positions[made])
            ko, banned, made = play(board, colour, point), -colour, made + 1
        latest = np.roll(latest, 1)
        latest[0] = point
    return NOWHERE
