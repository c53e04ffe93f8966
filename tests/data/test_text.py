import pytest

from torchnerv.data import read_text, text
from torchnerv.errors import UserError

TEXT = "añо中🙂\n\nsecond line\n"


@pytest.mark.parametrize(
    ("saved", "encoding"),
    [
        (TEXT.encode(), "utf-8"),
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode(), "utf-8"),
        (TEXT.replace("\n", "\r").encode(), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
    ],
)
def test_as_people_save_it(tmp_path, saved, encoding):
    (tmp_path / "text").write_bytes(saved)
    assert read_text(tmp_path / "text", encoding) == TEXT


def test_another_encoding_is_an_error_with_the_offset(tmp_path):
    file = tmp_path / "text"
    file.write_bytes(("a" * 20_000 + "ño").encode("latin-1"))
    with pytest.raises(UserError, match=r"byte offset 20000: set data\.encoding"):
        read_text(file)
    assert read_text(file, "latin-1").endswith("año")
    with pytest.raises(UserError, match=r"data\.encoding: unknown encoding"):
        read_text(file, "latin-99")


def test_a_folder(tmp_path):
    files = {"b.txt": "B", "a/c.md": "C\n", "d.txt": "D", "empty.txt": "", ".git/x": "X", ".y": "Y"}
    for name, contents in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(contents)
    assert read_text(tmp_path) == "C\nB\nD"
    assert read_text(tmp_path, pattern="*.txt") == "B\nD"
    with pytest.raises(UserError, match=r"no file that matches data\.pattern=\*\.py"):
        read_text(tmp_path, pattern="*.py")


def test_the_default_is_pythons_own_source():
    assert "class ArgumentParser(" in read_text(None)


def test_too_much_text_is_refused_unread(tmp_path):
    with (tmp_path / "text").open("wb") as file:
        file.write(b"\xff")
        file.truncate(text.MAX_BYTES + 1)
    with pytest.raises(UserError, match="the limit is 1,073,741,824"):
        read_text(tmp_path / "text")
