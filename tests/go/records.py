"""Games for the tests."""

import random
from pathlib import Path

from torchnerv.go import Game
from torchnerv.go.game import point_at

LETTERS = "abcdefghijklmnopqrs"


def played(black="", white=""):
    game = Game()
    for colour, names in ((1, black), (-1, white)):
        for name in names.split():
            game.play(colour, point_at(name))
    return game


def write_games(folder="games", count=6, moves=12):
    Path(folder).mkdir()
    for number in range(count):
        points = random.Random(number).sample([a + b for a in LETTERS for b in LETTERS], moves)
        nodes = "".join(f";{'BW'[i % 2]}[{point}]" for i, point in enumerate(points))
        Path(folder, f"{number}.sgf").write_text(f"(;GM[1]{nodes})")
    return Path(folder)
