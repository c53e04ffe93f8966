import pytest

from torchnerv.utils.atomic import partial_of, replacing


def write(path, folder):
    if folder:
        path.mkdir()
    (path / "file" if folder else path).write_text("new")


@pytest.mark.parametrize("folder", [False, True])
@pytest.mark.parametrize("sole_writer", [False, True])
def test_it_is_whole_or_absent(tmp_path, folder, sole_writer):
    path = tmp_path / "result"
    if sole_writer:
        write(partial_of(path), folder)  # by a process that was killed
    with pytest.raises(KeyboardInterrupt), replacing(path, sole_writer) as partial:  # noqa: PT012
        write(partial, folder)
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    with replacing(path, sole_writer) as partial:
        write(partial, folder)
        assert not path.exists()
    assert list(tmp_path.iterdir()) == [path]
    assert (path / "file" if folder else path).read_text() == "new"
