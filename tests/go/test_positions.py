import gzip
import shutil
import tarfile
from itertools import islice

import numpy as np
import pytest

from tests.go.records import write_games
from torchnerv.errors import UserError
from torchnerv.go import GoDataModule, SgfReader, positions, sgf
from torchnerv.go.game import name_of

NO_WHOLE_GAME = "no whole game can be read from byte 0 to the file's end"


def stones(position, low):
    kinds = position.ravel() % 16
    return {name_of(point) for point in np.flatnonzero((kinds > low) & (kinds <= low + 4))}


def test_set_up_stones_and_passes_are_no_targets(tmp_path):
    (tmp_path / "a.sgf").write_text("(;SZ[19]AB[cc:de];B[qq];W[];B[tt];W[pd])")
    (game,) = SgfReader(tmp_path)
    six = {column + row for column in "CD" for row in ("15", "16", "17")}
    assert [name_of(point) for point in game["targets"]] == ["R3", "Q16"]
    assert (stones(game["inputs"][0], 4), stones(game["inputs"][0], 8)) == (six, set())
    assert stones(game["inputs"][1], 8) == six | {"R3"}
    assert game["inputs"][1].ravel()[game["targets"][0]] // 16 == 3  # moves ago


def test_bad_games_are_skipped_with_file_and_reason(tmp_path):
    records = {
        "fine.SGF": b"\xef\xbb\xbfTitle\r\n(;HA[two]CA[nonsense]PB[\xff]\r\n"
        b";B[aa](;W[bb])(;W[cc];B[dd]))",
        "three.sgf": b"(;B[aa])\n(;B;W[bb])\n(;AW[aa];AE[aa];Black[aa];W[cc])",
        "small.sgf": b"(;SZ[9];B[aa])",
        "twice.sgf": b"(;B[aa];W[];B[aa])",
        "off.sgf": b"(;B[zz])",
        "cut.sgf": b"(;B[aa];W[b",
        "empty.sgf": b"",
        "chess.sgf": b"(;GM[3];W[aa])",
        "problem.sgf": b"(;AB[aa])",
        "zipped.sgf.gz": gzip.compress(b"(;B[ss])"),
        "._fine.sgf": b"junk",
    }
    for name, contents in records.items():
        (tmp_path / name).write_bytes(contents)
    with pytest.warns(UserWarning, match="skipped 8 of 12 games"):
        reader = SgfReader(tmp_path)
    assert reader.block_sizes.tolist() == [2, 1, 2, 1]
    assert {key.removeprefix(f"{tmp_path}/"): why for key, why in reader.skipped.items()} == {
        "three.sgf, game 2": "property with no values",
        "small.sgf": "its board size is 9, not 19",
        "twice.sgf": "move 3 is on an occupied point",
        "off.sgf": "the move 'zz' is not on the board",
        "cut.sgf": NO_WHOLE_GAME,
        "empty.sgf": NO_WHOLE_GAME,
        "chess.sgf": "it is not a game of Go",
        "problem.sgf": "it has no move",
    }
    with pytest.raises(UserError, match=r"no game to learn from\. .*small\.sgf: its board size"):
        SgfReader(tmp_path / "small.sgf")


def test_a_game_that_is_cut_off_costs_no_other(tmp_path):
    cut = "(;GM[1];B[aa](;W[bb])(;W[cc];B[dd])\n"
    (tmp_path / "a.sgf").write_text(f"{cut}(;DT[2020]PB[x];B[ee])\n{cut}(;FF[4];B[ff];W[gg])")
    with pytest.warns(UserWarning, match="skipped 2 of 4 games.*from byte 0 to byte 36"):
        assert SgfReader(tmp_path).block_sizes.tolist() == [1, 2]


def test_a_comment_in_an_undeclared_encoding_swallows_no_move(tmp_path):
    (tmp_path / "a.sgf").write_text("(;B[aa]C[表];W[bb];B[cc]C[\\];W[dd])", "shift_jis")
    assert [name_of(point) for point in SgfReader(tmp_path)[0]["targets"]] == ["A19", "B18", "C17"]
    (tmp_path / "a.sgf").write_text("(;B[aa]C[([表\\]) ];W[bb])", "utf-8")  # a real escape
    assert SgfReader(tmp_path).block_sizes.tolist() == [2]


@pytest.mark.parametrize("actual", ["shift_jis", "utf-8"])
def test_characters_whose_second_byte_is_a_bracket_or_an_escape(actual):
    (tree,) = sgf.games("(;CA[Shift_JIS]PB[江戸];B[pd]C[発表];W[dd];B[pp])".encode(actual))
    assert len(sgf.events(tree)) == 3


def test_a_broken_games_variations_are_no_games():
    _, error = sgf.games(b"(;B[aa])(;B[cc]x!;W[dd](;B[ee])(;B[gg]))")
    assert "from byte 8 to the file's end" in str(error)


def test_no_copy_of_a_validation_game_is_trained_on(tmp_path):
    folder = write_games(tmp_path / "games", 3)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "games").symlink_to(folder)
    assert len(GoDataModule(tmp_path / "linked", folder / "1.sgf").train) == 2


def test_an_archive_the_cache_and_the_split_by_game(tmp_path, monkeypatch):
    folder = write_games(tmp_path / "games", 10)
    for file in sorted(folder.iterdir()):
        shutil.copy(file, folder / f"copy of {file.name}")
    with tarfile.open(packed := tmp_path / "games.tar.xz", "w:xz") as archive:
        archive.add(folder, "games")
    data, same = (GoDataModule(path, val_fraction=0.2) for path in (folder, packed))
    train, val = ({game["targets"].tobytes() for game in part} for part in (data.train, data.val))
    assert (len(train), len(val), len(data.val), train & val) == (8, 2, 4, set())
    assert same.same_split(data.state_dict())
    monkeypatch.setattr(positions, "replay", None)
    np.testing.assert_equal(list(GoDataModule(packed, val_fraction=0.2).val), list(data.val))
    packed.write_bytes(packed.read_bytes()[:100])
    with pytest.raises(UserError, match=r"games\.tar\.xz is cut off"):
        SgfReader(packed)
    monkeypatch.setattr(sgf, "MAX_BYTES", 10)
    with pytest.raises(UserError, match="over the limit"):
        SgfReader(folder / "0.sgf")


@pytest.mark.real_data
def test_professional_games(real_data, tmp_path):
    from sgfmill.sgf import Sgf_game
    from sgfmill.sgf_moves import get_setup_and_moves

    records = [text for _, text in islice(sgf.records(real_data / "go/cwi_pro_games.tar.gz"), 30)]
    (tmp_path / "all.sgf").write_bytes(b"\n".join(records))
    for record, game in zip(records, SgfReader(tmp_path), strict=True):
        board, moves = get_setup_and_moves(Sgf_game.from_bytes(record))
        *before, (last, _) = moves = [(colour, place) for colour, place in moves if place]
        assert game["targets"].tolist() == [row * 19 + column for _, (row, column) in moves]
        for colour, place in before:
            board.play(*place, colour)
        own = {
            name_of(r * 19 + c) for colour, (r, c) in board.list_occupied_points() if colour == last
        }
        assert stones(game["inputs"][-1], 4) == own
