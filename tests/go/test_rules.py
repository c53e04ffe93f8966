"""The compiled rules against sgfmill's board and a plain count of liberties."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.go.records import played
from torchnerv.errors import UserError
from torchnerv.go import Game, rules
from torchnerv.go.game import point_at
from torchnerv.models import GoNet

NAMES = {1: "b", -1: "w"}


def beside(row, column):
    steps = ((row + 1, column), (row - 1, column), (row, column + 1), (row, column - 1))
    return {place for place in steps if min(place) >= 0 and max(place) < 19}


def liberties(board, place):
    chain, grown = set(), {place}
    while grown != chain:
        chain, near = grown, {n for stone in grown for n in beside(*stone)}
        grown = chain | {n for n in near if board.get(*n) == board.get(*place)}
    return {n for n in near if board.get(*n) is None}


def expected_byte(board, colour, place, ko):
    if stone := board.get(*place):
        return (4 if stone == colour else 8) + min(4, len(liberties(board, place)))
    (after := board.copy()).play(*place, colour)
    if after.get(*place) is None or place == ko:
        return 0
    captured = {n for n in beside(*place) if board.get(*n) and not after.get(*n)}
    free = {n for n in liberties(after, place) if not board.get(*n)} | captured
    return min(4, len(free)) + 128 * bool(captured)


@settings(max_examples=12)
@given(st.integers(0, 10**6))
def test_random_fights_in_a_corner(seed):
    from sgfmill.boards import Board

    draw, game, board, ko = random.Random(seed), Game(), Board(19), None
    corner = [(row, column) for row in range(5) for column in range(4)]
    events, positions = [], []
    for _ in range(70):
        colour = game.to_move
        position = game.position(colour)
        expected = {p: expected_byte(board, NAMES[colour], p, ko) for p in corner}
        assert {p: position[p] & 0b10001111 for p in corner} == expected
        if choices := [p for p in corner if 1 <= expected[p] % 16 <= 4]:
            row, column = draw.choice(choices)
            point, ko = row * 19 + column, board.play(row, column, NAMES[colour])
            positions.append(position.ravel())
        else:
            point, ko = -1, None
        game.play(colour, point)
        events.append((rules.MOVE, colour, point))
    found = np.empty_like(positions)
    assert rules.replay(np.array(events), found) == rules.NOWHERE
    np.testing.assert_equal(found, positions)


def test_ko_suicide_and_undo():
    game = played("A2 B1 B3", "C1 C3 D2")
    game.play(1, point_at("C2"))
    game.play(-1, point_at("B2"))
    for colour, name, why in ((1, "C2", "retakes a ko"), (1, "B2", "is occupied")):
        with pytest.raises(UserError, match=why):
            game.play(colour, point_at(name))
    ages = game.position(1).ravel() // 16 % 8
    assert [ages[point_at(name)] for name in ("B2", "C2", "D2", "C3", "C1")] == [1, 2, 3, 4, 0]
    game.play(1, -1)
    game.play(-1, -1)
    assert game.legal(1)[point_at("C2")]
    assert game.repeats(1, point_at("C2"))
    for _ in range(3):
        game.undo()
    assert game.board[[point_at("B2"), point_at("C2")]].tolist() == [0, 1]
    with pytest.raises(UserError, match="A1 is suicide"):
        game.play(-1, 0)


def test_a_suicide_in_a_record_removes_its_chain():
    board = played("A1", "A2 B2 C1").board.copy()
    rules.play(board, 1, point_at("B1"))
    np.testing.assert_equal(board, played("", "A2 B2 C1").board)


@pytest.mark.parametrize(
    ("black", "white", "name", "eye"),
    [
        ("A2 B1", "", "A1", True),
        ("A2 B1", "B2", "A1", False),
        ("C2 B3 D3 C4", "B2", "C3", True),
        ("C2 B3 D3 C4", "B2 D4", "C3", False),
        ("C2 B3 D3", "", "C3", False),
    ],
)
def test_eyes(black, white, name, eye):
    assert played(black, white).is_eye(1, point_at(name)) == eye


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_model_turns_its_logits_back_from_all_eight_symmetries(device):
    model = GoNet(4, 2).to(device, torch.float64).eval()
    position = torch.from_numpy(played("C4 D7", "Q3").position(1)).to(device)
    views = []
    for turns in range(4):
        views.append(model(position.rot90(turns)[None]).view(19, 19).rot90(-turns))
        views.append(model(position.t().rot90(turns)[None]).view(19, 19).rot90(-turns).t())
    views = torch.stack(views).flatten(1)
    torch.testing.assert_close(model.averaged(position), views.softmax(1).mean(0))
    assert model.averaged(position)[point_at("D7")] == 0
    model.training = True  # but not its batch norms
    distances, nearest = (model(position.expand(80, -1, -1))[:, None] - views).abs().amax(2).min(1)
    assert distances.max() < 1e-9
    assert len(nearest.unique()) == 8
