"""The player, in the terminal and as a GTP engine."""

import io
import os
import re
import shutil
import subprocess

import pytest

from tests.go.records import played
from torchnerv.go import Game, Player, terminal
from torchnerv.go.game import name_of, point_at
from torchnerv.go.gtp import Engine
from torchnerv.models import GoNet

GNUGO = shutil.which("gnugo", path=os.pathsep.join([os.environ["PATH"], "/usr/games"]))


@pytest.fixture
def player():
    return Player(GoNet(4, 2))


def answers(engine, *lines):
    engine.serve(lines, output := io.StringIO())
    return output.getvalue().split("\n\n")[:-1]


def test_the_protocol(player):
    talk = [
        ("1 protocol_version\r\n", "=1 2"),
        ("\tknown_command  genmove # remark", "= true"),
        ("known_command dance", "= false"),
        ("7 dance", "?7 unknown command"),
        ("boardsize 9", "? unacceptable size"),
        ("boardsize 19", "= "),
        ("komi lots", "? syntax error"),
        ("undo", "? cannot undo"),
        ("fixed_handicap 10", "? invalid number of stones"),
        ("set_free_handicap A1 a1", "? bad vertex list"),
        ("fixed_handicap 5", "= D4 Q16 D16 Q4 K10"),
        ("place_free_handicap 2", "? board not empty"),
        ("play White k10", "? illegal move"),
        ("play w I5", "? syntax error"),
        ("play w", "? syntax error"),
        ("play W PASS", "= "),
        ("undo", "= "),
        ("undo", "? cannot undo"),
        ("quit", "= "),
    ]
    lines, expected = zip(*talk, strict=True)
    assert answers(engine := Engine(player), "", "# only a remark", *lines, "name") == list(
        expected
    )
    assert "10 . . . . . . . . . X . " in answers(engine, "showboard")[0]


def test_it_passes_rather_than_fill_its_eyes_or_commit_suicide(player):
    engine = Engine(player)
    engine.game = Game(set(range(361)) - {0, 100})
    assert answers(engine, "genmove b", "genmove w") == ["= pass"] * 2


def test_it_does_not_retake_a_ko_even_after_passes(player):
    game = played("A2 B1 B3 C2", "C1 C3 D2 B2")
    for _ in range(2):
        assert point_at("C2") not in dict(player.best(game, 1, 361))
        game.play(1, -1)
        game.play(-1, -1)


def test_the_terminal(player, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("undo\nq16\nQ16\nz9\n2\nu\npass\n\n"))
    terminal.play(player)
    text, best = capsys.readouterr().out, player.best(played("Q16"), -1, 3)
    assert "   ".join(f"{i + 1}: {name_of(p)} {c:.1%}" for i, (p, c) in enumerate(best)) in text
    for words in ("no move to undo", "Q16 is occupied", "'z9' is no point"):
        assert words in text
    boards = re.findall(r"^19.*?^ 1.*?$", text, re.DOTALL | re.MULTILINE)
    counts = [(board.count("X"), board.count("O")) for board in boards]
    assert counts == [(0, 0), (1, 0), (1, 1), (1, 0), (1, 0), (2, 0)]
    assert "(X)" in boards[1]


@pytest.mark.skipif(GNUGO is None, reason="needs Debian's gnugo")
def test_a_whole_game_against_gnugo(player):
    engine, passes = Engine(player), 0
    command = [GNUGO, "--mode", "gtp", "--level", "0", "--seed", "1", "--never-resign"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as gnugo:

        def theirs(line):
            print(line, file=gnugo.stdin, flush=True)
            return "".join(iter(gnugo.stdout.readline, "\n")).rstrip("\n")

        def ours(line):
            return answers(engine, line)[0]

        for count in range(2, 10):
            lines = "clear_board", f"fixed_handicap {count}"
            assert {*[*map(ours, lines)][1].split()} == {*[*map(theirs, lines)][1].split()}
        while passes < 2:
            assert len(engine.game.moves) < 1500
            colour = "b" if engine.game.to_move == 1 else "w"
            # GNU Go thinks for long, so after the opening it only checks the moves of both sides.
            is_theirs = colour == "w" and len(engine.game.moves) < 30
            mover, other = (theirs, ours) if is_theirs else (ours, theirs)
            move = mover(f"genmove {colour}").removeprefix("= ")
            assert other(f"play {colour} {move}") == "= "
            passes = passes + 1 if move.lower() == "pass" else 0
        black = {name_of(point) for point in range(361) if engine.game.board[point] == 1}
        assert set(theirs("list_stones black").split()[1:]) == black
        assert len(engine.game.moves) > 100
