"""One game in progress."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from torchnerv.errors import UserError
from torchnerv.go import rules
from torchnerv.go.rules import BLACK, NEIGHBOURS, NOWHERE, WHITE
from torchnerv.models.go_points import ILLEGAL, KIND_BITS, POINTS, REMEMBERED, SIZE

COLUMNS = "ABCDEFGHJKLMNOPQRST"

_DIAGONALS = rules.around([(1, 1), (1, -1), (-1, 1), (-1, -1)])


def name_of(point: int) -> str:
    return "pass" if point == NOWHERE else f"{COLUMNS[point % SIZE]}{point // SIZE + 1}"


_POINTS = {name_of(point).upper(): point for point in range(NOWHERE, POINTS)}


def point_at(name: str) -> int:
    if name.upper() not in _POINTS:
        raise UserError(f"{name!r} is no point: those are A1 to T19, without I")
    return _POINTS[name.upper()]


class _Turn(NamedTuple):
    colour: int
    point: int
    board: np.ndarray  # after it
    ko: int


class Game:
    """Colours are 1 for Black and -1 for White, and points are numbered as in `go_points`, with -1
    for a pass. Suicide and retaking a ko at once are refused. Either colour may move at any time.

    Args:
        handicap: Black's stones before the first move.
    """

    def __init__(self, handicap: Iterable[int] = ()) -> None:
        board = np.zeros(POINTS, np.int8)
        board[list(handicap)] = BLACK
        self._turns = [_Turn(BLACK if board.any() else WHITE, NOWHERE, board, NOWHERE)]

    @property
    def board(self) -> np.ndarray:
        return self._turns[-1].board

    @property
    def to_move(self) -> int:
        return -self._turns[-1].colour

    @property
    def moves(self) -> list[int]:
        return [turn.point for turn in self._turns[1:]]

    def position(self, colour: int) -> np.ndarray:
        """`[19, 19]`: what a model is given."""
        position, latest = np.empty(POINTS, np.uint8), self.moves[::-1][:REMEMBERED]
        ko = self._turns[-1].ko if colour == self.to_move else NOWHERE
        rules.describe(self.board, colour, ko, np.array(latest, np.int64), position)
        return position.reshape(SIZE, SIZE)

    def _after(self, colour: int, point: int) -> _Turn:
        board = self.board.copy()
        ko = NOWHERE if point == NOWHERE else rules.play(board, colour, point)
        return _Turn(colour, point, board, ko)

    def legal(self, colour: int) -> np.ndarray:
        """For each point."""
        return (self.board == 0) & (self.position(colour).ravel() & KIND_BITS != ILLEGAL)

    def play(self, colour: int, point: int) -> None:
        if colour not in (BLACK, WHITE) or not NOWHERE <= point < POINTS:
            raise UserError(f"there is no colour {colour} or no point {point}")
        if point != NOWHERE and not self.legal(colour)[point]:
            ko = point == self._turns[-1].ko
            why = "is occupied" if self.board[point] else "retakes a ko" if ko else "is suicide"
            raise UserError(f"{name_of(point)} {why}")
        self._turns.append(self._after(colour, point))

    def undo(self) -> None:
        if len(self._turns) == 1:
            raise UserError("there is no move to undo")
        self._turns.pop()

    def repeats(self, colour: int, point: int) -> bool:
        """Whether a legal move would bring an earlier board back."""
        board = self._after(colour, point).board.tobytes()
        return any(turn.board.tobytes() == board for turn in self._turns)

    def is_eye(self, colour: int, point: int) -> bool:
        """Whether all neighbours are own stones, and the other's diagonal ones cannot cut them."""
        sides, corners = (
            self.board[p[p != NOWHERE]] for p in (NEIGHBOURS[point], _DIAGONALS[point])
        )
        return bool(
            (sides == colour).all() and (corners == -colour).sum() < 1 + (len(corners) == 4)
        )

    def drawn(self, marks: dict[int, str] | None = None) -> str:
        """X is Black and O is White. The last move is in brackets."""
        cells = [(marks or {}).get(point, ".XO"[stone]) for point, stone in enumerate(self.board)]
        lines, last = [letters := f"   {' '.join(COLUMNS)}"], self._turns[-1].point
        for row in reversed(range(SIZE)):
            text = list(f" {' '.join(cells[row * SIZE : (row + 1) * SIZE])} ")
            if last // SIZE == row:
                text[2 * (last % SIZE)], text[2 * (last % SIZE) + 2] = "()"
            lines.append(f"{row + 1:2}{''.join(text)}{row + 1}")
        return "\n".join([*lines, letters])
