import sys

import pytest

from tests.cli.recipes import CORPUS, TINY
from torchnerv.cli.main import main


@pytest.fixture(autouse=True)
def _in_a_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(CORPUS, "utf-8")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process, and returns what it printed."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["torchnerv", *map(str, arguments)])
        monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise
        return capsys.readouterr()

    return run


@pytest.fixture
def train(cli):
    return lambda *arguments: cli("train", *TINY, *arguments)


@pytest.fixture
def refused():
    """Checks that a command stops with one line, and returns it."""

    def run(command, *arguments):
        with pytest.raises(SystemExit) as stop:
            command(*arguments)
        (line,) = stop.value.code.splitlines()
        assert line.startswith("error: ")
        return line

    return run
