"""An engine for version 2 of the Go Text Protocol."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import TextIO

import torchnerv
from torchnerv.errors import UserError
from torchnerv.go.game import Game, name_of, point_at
from torchnerv.go.player import Player
from torchnerv.go.rules import BLACK, NOWHERE, WHITE
from torchnerv.models.go_points import POINTS, SIZE

_COLOURS = {"b": BLACK, "black": BLACK, "w": WHITE, "white": WHITE}
_STARS = ("D4", "Q16", "D16", "Q4", "D10", "Q10", "K4", "K16")


class _Failure(Exception):
    """Its text is one that the protocol lays down."""


class Engine:
    """A command that fails changes nothing."""

    def __init__(self, player: Player) -> None:
        self._player, self.game = player, Game()
        self._commands: dict[str, Callable[..., str | None]] = {
            "protocol_version": lambda: "2",
            "name": lambda: "torchnerv",
            "version": lambda: torchnerv.__version__,
            "known_command": lambda name: str(name in self._commands).lower(),
            "list_commands": lambda: "\n".join(self._commands),
            "quit": lambda: None,
            "boardsize": self._boardsize,
            "clear_board": self._clear_board,
            "komi": self._komi,
            "fixed_handicap": self._fixed_handicap,
            "place_free_handicap": self._place_free_handicap,
            "set_free_handicap": self._set_free_handicap,
            "play": self._play,
            "genmove": self._genmove,
            "undo": self._undo,
            "showboard": lambda: f"\n{self.game.drawn()}",
        }

    def _boardsize(self, size: str) -> None:
        if int(size) != SIZE:
            raise _Failure("unacceptable size")
        self._clear_board()

    def _clear_board(self) -> None:
        self.game = Game()

    def _komi(self, komi: str) -> None:
        float(komi)  # the model predicts moves, and does not count

    def _set_free_handicap(self, *names: str) -> None:
        points = {point_at(name) for name in names}
        if self.game.board.any():
            raise _Failure("board not empty")
        if not 2 <= len(points) == len(names) < POINTS or NOWHERE in points:
            raise _Failure("bad vertex list")
        self.game = Game(points)

    def _fixed_handicap(self, stones: str) -> str:
        if not 2 <= (count := int(stones)) <= 9:
            raise _Failure("invalid number of stones")
        names = [*_STARS[: count - 1], "K10"] if count in (5, 7, 9) else _STARS[:count]
        self._set_free_handicap(*names)
        return " ".join(names)

    def _place_free_handicap(self, stones: str) -> str:
        """An engine may place fewer than it is asked to."""
        return self._fixed_handicap("9" if 9 < int(stones) < POINTS else stones)

    def _play(self, colour: str, name: str) -> None:
        move = _COLOURS[colour.lower()], point_at(name)
        try:
            self.game.play(*move)
        except UserError:
            raise _Failure("illegal move") from None

    def _genmove(self, colour: str) -> str:
        own = _COLOURS[colour.lower()]
        self.game.play(own, point := self._player.choose(self.game, own))
        return name_of(point)

    def _undo(self) -> None:
        if not self.game.moves:
            raise _Failure("cannot undo")
        self.game.undo()

    def _answer(self, name: str = "", *arguments: str) -> tuple[str, str]:
        if (command := self._commands.get(name)) is None:
            return "?", "unknown command"
        try:
            inspect.signature(command).bind(*arguments)
            return "=", command(*arguments) or ""
        except _Failure as failure:
            return "?", str(failure)
        except (KeyError, TypeError, ValueError):
            return "?", "syntax error"

    def serve(self, lines: Iterable[str], output: TextIO) -> None:
        """Until `quit` or the end of the input."""
        for line in lines:
            if not (words := re.sub(r"[\x00-\x08\x0a-\x1f\x7f]|#.*", "", line).split()):
                continue
            number = words.pop(0) if words[0].isdecimal() else ""
            sign, text = self._answer(*words)
            print(f"{sign}{number} {text}\n", file=output, flush=True)
            if words == ["quit"]:
                return
